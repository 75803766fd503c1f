"""Gradient tables as FSL's pair of text files."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.gradients import Gradients
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.names import beside
from napari_medgpu.io.text import read_numbers
from napari_medgpu.volume import Volume

_IGNORED = "The gradient files are ignored. "


def read_gradients(bvals_path: str | os.PathLike[str], bvecs_path: str | os.PathLike[str]) -> Gradients:
    """Read FSL's `.bval` and `.bvec` files, with the volumes along either the rows or the columns."""
    if not (isinstance(bvals_path, str | os.PathLike) and isinstance(bvecs_path, str | os.PathLike)):
        raise MedGPUError("read_gradients takes two file names. For arrays, use Gradients(bvals, bvecs).")
    bvals, bvecs = (read_numbers(Path(os.path.expanduser(path))) for path in (bvals_path, bvecs_path))  # noqa: PTH111
    try:
        return Gradients(bvals, bvecs.T if bvecs.shape == (3, 3) else bvecs)  # FSL's own layout, where both would fit
    except MedGPUError as error:
        raise MedGPUError(f"{bvals_path} and {bvecs_path}: {error}") from None


def check_length(gradients: Gradients, volume: Volume) -> None:
    """Refuse a table that does not have an entry for each frame."""
    if len(gradients) != volume.n_frames:
        raise MedGPUError(
            f"The gradient table has {len(gradients)} entries, but {volume.name} has {volume.n_frames} "
            f"volume{'s' * (volume.n_frames > 1)}. Use the table that belongs to this scan."
        )


def with_gradients(volume: Volume, path: Path) -> Volume:
    """Add the gradients in the files beside the image `path`. Faulty files become a note: the image still opens."""
    files = _sidecars(path)
    if not any(file.exists() for file in files):
        return volume
    try:
        gradients = read_gradients(*files)
        check_length(gradients, volume)
    except MedGPUError as error:
        return replace(volume, notes=(*volume.notes, f"{_IGNORED}{error}"))
    return replace(volume, gradients=gradients)


def gradient_fault(volume: Volume) -> str | None:
    """Why the gradient files beside `volume` could not be used, if there were any."""
    return next((note.removeprefix(_IGNORED) for note in volume.notes if note.startswith(_IGNORED)), None)


def write_gradients(volume: Volume, path: Path, stage: Stage) -> None:
    """Write FSL's two files beside the image `path`."""
    bvals, bvecs = _sidecars(path)
    present = with_gradients(replace(volume, gradients=None), path).gradients
    if (gradients := volume.gradients) is not None:
        check_length(gradients, volume)
        if present is not None and all(map(np.array_equal, _numbers(present), _numbers(gradients))):
            return  # most likely the input's own files
        np.savetxt(stage(bvals), gradients.bvals[None], "%.10g")
        np.savetxt(stage(bvecs), gradients.bvecs.T * gradients.lengths, "%.10g")
    elif present is not None:
        # They may be the only copy, so they are not ours to delete.
        raise MedGPUError(
            f"{bvals} and {bvecs.name} would be taken for the gradients of {volume.name}, which has none. "
            "Move them, or choose another name."
        )


def _numbers(gradients: Gradients) -> tuple[np.ndarray, ...]:
    return gradients.bvals, gradients.bvecs, gradients.lengths


def _sidecars(path: Path) -> tuple[Path, Path]:
    return beside(path, ".bval"), beside(path, ".bvec")
