"""A small raw BIDS study of diffusion scans, in which the patients' left corticospinal tract is damaged."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import in_threads
from napari_medgpu.core.harmonics import spiral
from napari_medgpu.samples import head
from napari_medgpu.samples.study import EPI_FIELDS, Head, Scanner, generated_head, start_visit, write_image, write_json
from napari_medgpu.samples.tracts import bundles_at

DAMAGED = "corticospinal tract"

_BVALS = np.repeat([0.0, 1000.0], [2, 24])
_S0 = np.array([2000, 1100, 800], np.float32)  # fluid, grey matter, white matter
_DIFFUSIVITIES = np.array([3.0e-3, 0.9e-3, 0.75e-3], np.float32)  # mm^2/s, outside the bundles
_D_PARALLEL = 1.7e-3
_D_ACROSS = 0.3e-3
_D_ACROSS_DAMAGED = 0.6e-3
_SIGMA = 25.0


def write_diffusion_study(folder: Path, *, subjects: int = 8, t1_mm: float = 2.0, dwi_mm: float = 3.5) -> Path:
    """Write the dataset, and return its folder. The odd subjects are patients."""
    write_json(folder / "dataset_description.json", {"Name": "A generated diffusion study", "BIDSVersion": "1.10.0"})
    head.tissues()  # once, and not in each thread

    def write(number: int) -> str:
        subject = f"sub-{number:02}"
        is_patient = bool(number % 2)
        random = np.random.default_rng(number)
        own = generated_head(random, t1_mm)
        scanner = start_visit(folder, subject, own, random, dwi_mm)
        _write_scan(folder / subject / "dwi" / f"{subject}_dwi", Tissue(own, is_patient), scanner, random)
        return f"{subject}\t{'patients' if is_patient else 'controls'}"

    rows = ["participant_id\tgroup", *in_threads(write, range(1, subjects + 1))]
    (folder / "participants.tsv").write_text("\n".join(rows) + "\n", "utf-8")
    return folder


class Tissue:
    """A head's diffusion signal: a tensor in each drawn bundle, and isotropic diffusion elsewhere."""

    def __init__(self, own: Head, is_patient: bool) -> None:
        assert own.origins is not None
        self._inside = own.tissues.sum(axis=0) > 0.01
        self._tissues = own.tissues[:, self._inside]
        places = own.origins[:, self._inside].T
        indices = np.argwhere(self._inside)[:, ::-1]
        in_head = np.column_stack([indices, np.ones(len(indices))]) @ own.affine.T
        to_head = np.linalg.inv(np.linalg.lstsq(in_head, places)[0][:3])
        self._bundles = []
        self._filled = np.zeros(len(places))
        for name, (share, axes) in bundles_at(places).items():
            within = np.flatnonzero(share)
            axes = axes[within] @ to_head
            is_damaged = (places[within, 0] < 0) & is_patient & (name == DAMAGED)
            across = np.where(is_damaged, _D_ACROSS_DAMAGED, _D_ACROSS)
            self._bundles.append((within, share[within], axes / np.linalg.norm(axes, axis=1, keepdims=True), across))
            self._filled += share

    def signal(self, b: float, direction: np.ndarray) -> np.ndarray:
        of_fibres = np.zeros(len(self._filled))
        for within, share, axes, across in self._bundles:
            of_fibres[within] += share * np.exp(-b * (across + (_D_PARALLEL - across) * (axes @ direction) ** 2))
        fluid, grey, white = self._tissues * _S0[:, None]
        in_fluid, in_grey, in_white = np.exp(-b * _DIFFUSIVITIES)
        rest = np.maximum(1 - self._filled, 0) * (grey * in_grey + white * in_white)
        signal = np.zeros(self._inside.shape, np.float32)
        signal[self._inside] = fluid * in_fluid + rest + (grey + white) * of_fibres / np.maximum(self._filled, 1)
        return signal


def _write_scan(start: Path, tissue: Tissue, scanner: Scanner, random: np.random.Generator) -> None:
    """The head drifts by a mm or two, and moves while one slice of one volume is taken, which loses its signal."""
    weighted = _BVALS > 0
    signs = random.choice([-1, 1], (weighted.sum(), 1))
    directions = np.zeros((len(_BVALS), 3))
    directions[weighted] = random.permutation(spiral(int(weighted.sum()), 0)) * signs
    motion = np.cumsum(random.normal(0, 0.2, (len(_BVALS), 6)), axis=0) * np.repeat([1, np.pi / 180], 3)
    scan = np.stack([
        scanner.image(scanner.blurred(tissue.signal(b, scanner.direction_in_head(direction, moved))), moved)
        for b, direction, moved in zip(_BVALS, directions, motion - motion[0], strict=True)
    ])  # fmt: skip
    scan[random.choice(np.flatnonzero(weighted)), scanner.shape[0] // 2] *= 0.3
    real, imaginary = _SIGMA * random.standard_normal((2, *scan.shape), np.float32)
    write_image(Path(f"{start}.nii.gz"), np.hypot(scan + real, imaginary), scanner.affine, EPI_FIELDS)
    np.savetxt(f"{start}.bval", [_BVALS], "%d")
    np.savetxt(f"{start}.bvec", (directions * (-1, 1, 1)).T, "%.6f")  # FSL's frame reverses x on a right-handed grid
