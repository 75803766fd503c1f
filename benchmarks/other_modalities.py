"""CT, PET, FA and EPI images that are drawn from a T1 head's anatomy, so that their true alignment is known."""

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg

# The values of fluid, grey matter, white matter, bone, other tissue and air; the voxel and the blur in mm; the noise.
MODALITIES = {
    "ct": ((8, 38, 28, 1200, 30, -1000), (2, 2, 3), 0.5, 4),
    "pet": ((0, 4, 1, 0.1, 0.6, 0), (2.5, 2.5, 2.5), 2.8, 0.25),
    "amyloid": ((0, 1.1, 2, 0.3, 0.6, 0), (2.5, 2.5, 2.5), 2.8, 0.15),
    "fa": ((0.07, 0.15, 0.5, 0, 0, 0), (2.2, 2.2, 2.2), 0.7, 0.04),
    "epi": ((1000, 800, 620, 20, 90, 0), (3, 3, 3.3), 1.0, 15),
}


def classes(t1: mg.Volume, brain: np.ndarray) -> np.ndarray:
    """The shares of those six classes in each voxel, by the T1's values within and outside the brain."""
    even = np.asarray(mg.anatomy.correct_bias(t1, mask=brain, device="cpu").data)
    levels = np.percentile(even[brain], [2, 42, 85])
    inner = [brain * np.interp(even, levels, np.eye(3)[tissue]) for tissue in range(3)]
    bright = np.pad(even > 0.35 * levels[1], 5)
    head = ndimage.binary_closing(bright, iterations=3)[5:-5, 5:-5, 5:-5]
    for axis in range(3):
        head = np.stack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(head, axis, 0)], axis)
    depth_mm = ndimage.distance_transform_edt(~brain, t1.spacing_mm)
    dark = np.interp(even / levels[1], [0.4, 0.8], [1, 0])
    bone = head * np.where(depth_mm < 12, np.maximum(dark, depth_mm < 6), 0) * (depth_mm > 2)
    inner[0] = inner[0] + (head & ~brain & (depth_mm <= 2))
    other = (head & (depth_mm > 2)) - bone
    return np.array([*inner, bone, other, 1 - sum(inner) - bone - other], np.float32)


def drawn(modality: str, shares: np.ndarray, t1: mg.Volume, seed: int) -> tuple[mg.Volume, np.ndarray]:
    """An image of the head in another pose, and the matrix that takes the T1's points to its own."""
    levels, voxel_mm, blur_mm, noise = MODALITIES[modality]
    random = np.random.default_rng(seed)
    values = np.tensordot(levels, shares, 1)
    if modality == "fa":  # tracts differ in anisotropy, which a T1 does not show
        tracts = ndimage.gaussian_filter(random.normal(size=t1.shape), 4 / t1.spacing_mm)
        values += 0.13 * shares[2] * tracts / tracts.std()
    values = ndimage.gaussian_filter(values, blur_mm / t1.spacing_mm)

    centre = t1.affine[:3] @ [*np.argwhere(shares[1] > 0.5).mean(axis=0)[::-1], 1]
    shape = np.ceil(np.array([200, 220, 170]) / voxel_mm).astype(int)
    axes = Rotation.from_rotvec(random.uniform(-12, 12, 3), degrees=True).as_matrix() * voxel_mm
    in_t1 = from_matvec(axes, centre + random.uniform(-5, 5, 3) - axes @ shape / 2)
    to_index = np.linalg.solve(t1.affine, in_t1)[[2, 1, 0, 3]][:, [2, 1, 0, 3]]

    def sampled(image: np.ndarray, outside: float) -> np.ndarray:
        return np.asarray(ndimage.affine_transform(image, to_index, 0, tuple(shape[::-1]), order=1, cval=outside))

    values = sampled(values, levels[-1])
    grain = random.normal(size=values.shape)
    if modality in ("pet", "amyloid"):
        grain = ndimage.gaussian_filter(grain, 0.8)
        grain *= np.sqrt(values / values.max()) / grain.std()
    values += noise * grain
    if modality == "fa":
        values = values.clip(0.01, 1) * (sampled(shares[:3].sum(axis=0), 0) > 0.5)
    header = from_matvec(np.diag(voxel_mm), -shape * voxel_mm / 2)
    return mg.Volume(values.astype(np.float32), header, name=modality), header @ np.linalg.inv(in_t1)
