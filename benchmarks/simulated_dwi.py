"""A diffusion scan with a known truth, and faults to plant in it or in a real scan."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.samples import head
from napari_medgpu.samples.grid import Grid

WHITE_S0 = 750.0
_GREY_S0 = 1000.0
_FLUID_S0 = 1800.0
_LEAST_SLICE = 250  # voxels of brain in a slice that may be dropped


def protocol(shells: dict[int, int], seed: int = 0) -> mg.dmri.Gradients:
    """So many volumes at each b, with directions all over the sphere. A b = 0 comes first, and the rest are mixed."""
    random = np.random.default_rng(seed)
    vectors = []
    for b, count in shells.items():
        z = (np.arange(count) + 0.5) / count
        turn = np.pi * (3 - np.sqrt(5)) * np.arange(count)
        spiral = np.stack([np.sqrt(1 - z**2) * np.cos(turn), np.sqrt(1 - z**2) * np.sin(turn), z], axis=1)
        vectors.append(Rotation.random(rng=random).apply(spiral) * random.choice([-1, 1], (count, 1)) * (b > 0))
    bvals = np.repeat(list(shells), list(shells.values()))
    order = np.r_[0, 1 + random.permutation(len(bvals) - 1)]
    return mg.dmri.Gradients(bvals[order], np.concatenate(vectors)[order])


class Brain:
    """Fluid, cortex, and white matter with two crossing bundles, whose make-up varies from voxel to voxel."""

    def __init__(self, shape: tuple[int, int, int], spacing_mm: float, seed: int = 0) -> None:
        grid = Grid(shape, spacing_mm, head.CENTRE_MM)
        fine = Grid((2 * shape[0], 2 * shape[1], 2 * shape[2]), spacing_mm / 2, head.CENTRE_MM)
        tissues = head.tissues(fine).reshape(3, shape[0], 2, shape[1], 2, shape[2], 2).mean(axis=(2, 4, 6))
        self.fluid, self.grey, self.white = tissues
        self.mask = tissues.sum(axis=0) > 0.5
        self.affine = grid.affine
        random = np.random.default_rng(seed)

        def pattern(width_mm: float) -> np.ndarray:
            values = ndimage.gaussian_filter(
                random.standard_normal(shape, np.float32), width_mm / spacing_mm, mode="wrap"
            )
            return values / values.std()

        axes = np.array([[pattern(8) + 0.15 * pattern(1.5) for _ in range(3)] for _ in range(2)])
        self._axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        self._first_share = np.clip(0.8 + 0.2 * pattern(6) + 0.05 * pattern(1), 0.5, 1)
        self._axons = np.clip(0.5 + 0.08 * pattern(6) + 0.03 * pattern(1), 0.2, 0.8)

    def signal(self, b: float, direction: np.ndarray) -> np.ndarray:
        """For a gradient in RAS axes."""
        weighting = np.float32(b / 1000)
        squares = np.einsum("a,fa...->f...", direction.astype(np.float32), self._axes) ** 2
        inside = np.exp(-weighting * (0.1 + 1.8 * squares))
        outside = np.exp(-weighting * (0.8 + 1.1 * squares))
        first, second = self._axons * inside + (1 - self._axons) * outside
        white = self._first_share * first + (1 - self._first_share) * second
        grey = 0.3 * np.exp(-weighting * (0.25 + 0.3 * squares[1])) + 0.7 * np.exp(-weighting * 1.1)
        fluid = np.exp(-weighting * 3)
        return WHITE_S0 * self.white * white + _GREY_S0 * self.grey * grey + _FLUID_S0 * self.fluid * fluid

    def scan(self, gradients: mg.dmri.Gradients, poses: np.ndarray | None = None) -> mg.Volume:
        """Without noise. With `poses`, each volume has the contrast of a head that has turned so, but lies still."""
        directions = gradients.bvecs * (-1, 1, 1)  # FSL's frame reverses x on a right-handed grid
        if poses is not None:
            directions = np.einsum("na,nab->nb", directions, poses[:, :3, :3])
        data = np.stack([self.signal(b, way) for b, way in zip(gradients.bvals, directions, strict=True)])
        return mg.Volume(data.astype(np.float32), self.affine, gradients=gradients, name="simulated")


def with_noise(scan: mg.Volume, sigma: float | np.ndarray, seed: int = 0) -> mg.Volume:
    """The magnitude of the scan plus complex noise."""
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *scan.shape), np.float32) * np.float32(sigma)
    return scan.with_data(np.hypot(scan.data + real, imaginary))


@dataclass(frozen=True)
class Faults:
    motion: np.ndarray
    """(volumes, 6): shifts in mm, and turns in degrees about x, y and z through the middle of the image, in RAS."""
    eddy: np.ndarray
    """(volumes, 8): the shift in mm along j, by x, y, z, xy, xz, yz, x² - y² and 2z² - x² - y², with 100 mm as 1."""
    dropped: np.ndarray
    """(volumes, slices): the share of the signal that is lost."""

    @property
    def poses(self) -> np.ndarray:
        poses = np.tile(np.eye(4), (len(self.motion), 1, 1))
        poses[:, :3, :3] = Rotation.from_euler("xyz", self.motion[:, 3:], degrees=True).as_matrix()
        poses[:, :3, 3] = self.motion[:, :3]
        return poses


def random_faults(
    gradients: mg.dmri.Gradients,
    mask: np.ndarray,
    *,
    motion: float = 4,
    eddy: float = 1,
    dropped: float = 0.02,
    seed: int = 0,
) -> Faults:
    """Each volume but the first moves by up to `motion` mm and degrees along and about each axis.

    Eddy fields are linear in the gradient, but for a fifth that is random. With `eddy` = 1 they shift the brain's edge
    by about 2 mm. A share `dropped` of the weighted slices loses 30 to 90% of its signal.
    """
    random = np.random.default_rng(seed)
    count = len(gradients)
    moves = random.uniform(-motion, motion, (count, 6))
    moves[0] = 0
    strength = np.sqrt(gradients.bvals / gradients.bvals.max())[:, None]
    sizes = eddy * np.array([2, 2, 2, 0.7, 0.7, 0.7, 0.5, 0.3])
    fields = (gradients.bvecs @ random.normal(size=(3, 8)) + 0.2 * random.normal(size=(count, 8))) * strength * sizes
    may_drop = (gradients.bvals > 100)[:, None] & (
        ndimage.minimum_filter1d(mask.sum(axis=(1, 2)), 5, mode="constant") > _LEAST_SLICE
    )
    losses = random.uniform(0.3, 0.9, may_drop.shape) * (may_drop & (random.random(may_drop.shape) < dropped))
    return Faults(moves, fields, losses)


def with_faults(scan: mg.Volume, faults: Faults, shifts: np.ndarray | None = None) -> mg.Volume:
    """The scan as it would have been acquired. `shifts` are a distortion in voxels along j that moves with the head."""
    shape = scan.grid_shape
    to_mm = scan.affine[:3, :3][:, ::-1]
    middle = (np.array(shape) - 1)[:, None] / 2
    acquired = to_mm @ (np.indices(shape).reshape(3, -1) - middle)
    step = to_mm[:, 1:2]
    data = np.empty(scan.shape, np.float32)
    for number, (pose, field) in enumerate(zip(faults.poses, faults.eddy, strict=True)):
        shift = np.zeros(acquired.shape[1])
        for _ in range(4 if shifts is None else 8):
            moved = acquired - step * shift
            index = np.linalg.inv(to_mm) @ pose[:3, :3].T @ (moved - pose[:3, 3:]) + middle
            x, y, z = moved / 100
            terms = [x, y, z, x * y, x * z, y * z, x * x - y * y, 2 * z * z - x * x - y * y]
            shift = field @ terms / np.linalg.norm(step)
            if shifts is not None:
                shift += ndimage.map_coordinates(shifts, index, order=1, mode="nearest")
        values = ndimage.map_coordinates(np.float32(scan.data[number]), index, order=3, mode="nearest").reshape(shape)
        values *= 1 - np.gradient(shift.reshape(shape), axis=1)
        data[number] = np.maximum(values, 0) * (1 - faults.dropped[number, :, None, None])
    return scan.with_data(data)


def with_turned_gradients(scan: mg.Volume, faults: Faults) -> mg.Volume:
    """A real scan keeps its contrast when it is moved, so its gradients must be said to have turned with the head."""
    assert scan.gradients is not None
    axes = scan.affine[:3, :3] / np.linalg.norm(scan.affine[:3, :3], axis=0)
    to_scanner = axes * (-1, 1, 1) if np.linalg.det(axes) > 0 else axes
    turned = np.einsum("nab,nb->na", faults.poses[:, :3, :3], scan.gradients.bvecs @ to_scanner.T)
    return scan.with_data(scan.data, gradients=mg.dmri.Gradients(scan.gradients.bvals, turned @ to_scanner))
