"""Diffusion gradients in an NRRD header, by NA-MIC's convention.

One b-value belongs to the longest vector, and the others' follow from their squared lengths.
"""

from dataclasses import replace

import numpy as np

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, fsl_to_scanner
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats.text_headers import LPS_TO_RAS, numbers
from napari_medgpu.io.metadata.gradient_files import check_length


def added(volume: Volume, pairs: dict[str, str], frame: np.ndarray | None, to_ras: np.ndarray) -> Volume:
    """`volume` with the gradients in the key/value `pairs`. Faulty ones become a note: the image still opens."""
    if "dwmri_b-value" not in pairs:
        return volume
    try:
        with np.errstate(all="ignore"):
            vectors = _vectors(pairs, volume.n_frames)
            weights = np.square(vectors).sum(axis=1)
            bvals = float(pairs["dwmri_b-value"]) * weights / (weights.max() or 1)
            vectors = vectors @ (np.eye(3) if frame is None else frame.reshape(3, 3)) @ to_ras
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            return replace(volume, gradients=Gradients(bvals, vectors, frame="scanner"))
    except (MedGPUError, ValueError, LookupError):
        note = f"The gradients in the header of {volume.name} are ignored: they are damaged or do not fit its volumes."
        return replace(volume, notes=(*volume.notes, note))


def _vectors(pairs: dict[str, str], count: int) -> np.ndarray:
    vectors: list[np.ndarray] = []
    while True:
        number = f"{len(vectors):04}"
        if (text := pairs.get(f"dwmri_gradient_{number}")) is not None:
            vector = numbers(text, 3)
        elif (text := pairs.get(f"dwmri_b-matrix_{number}")) is not None:
            sizes, axes = np.linalg.eigh(numbers(text, 6)[[[0, 1, 2], [1, 3, 4], [2, 4, 5]]])
            vector = axes[:, -1] * np.sqrt(np.linalg.norm(sizes))
        elif len(vectors) == count:
            return np.array(vectors)
        else:
            raise ValueError
        if not 1 <= (repeats := int(pairs.get(f"dwmri_nex_{number}", 1))) <= count:
            raise ValueError
        vectors += [vector] * repeats


def lines(volume: Volume) -> list[str]:
    """The header's lines for the gradients of a volume that is written in LPS space."""
    if (gradients := volume.gradients) is None:
        return []
    check_length(gradients, volume)
    vectors = gradients.bvecs if gradients.frame == "scanner" else gradients.bvecs @ fsl_to_scanner(volume.affine).T
    highest = float(gradients.bvals.max())
    lengths = np.linalg.norm(vectors, axis=1)
    if not lengths[gradients.bvals > HIGHEST_REFERENCE_B].all():
        raise MedGPUError(f"NRRD cannot hold the b-values of {volume.name}, which has no directions. Save it as NIfTI.")
    vectors = (
        vectors
        @ LPS_TO_RAS[:3, :3]
        * (np.sqrt(gradients.bvals / (highest or 1)) / np.where(lengths, lengths, 1))[:, None]
    )
    return [
        "measurement frame: (1,0,0) (0,1,0) (0,0,1)",
        "modality:=DWMRI",
        f"DWMRI_b-value:={highest!r}",
        *(f"DWMRI_gradient_{n:04}:={' '.join(map(repr, row))}" for n, row in enumerate((vectors + 0.0).tolist())),
    ]
