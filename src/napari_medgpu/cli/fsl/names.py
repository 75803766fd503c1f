"""FSL's ways with image names: suffixes may be left out, and the environment chooses the one that is written."""

import os
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.images import holds_dicom
from napari_medgpu.io.names import stem

_OUTPUT_SUFFIXES = {"NIFTI_GZ": ".nii.gz", "NIFTI": ".nii", "NIFTI_PAIR": ".hdr", "NIFTI_PAIR_GZ": ".hdr.gz"}


def find_image(name: str) -> Path:
    path = Path(name)
    if os.path.isfile(path) and stem(path) != path.name:  # noqa: PTH113 - unlike Path.is_file, it never raises
        return path
    candidates = [path.parent / (stem(path) + suffix) for suffix in _OUTPUT_SUFFIXES.values()]
    found = list(filter(os.path.isfile, candidates))
    if not found and os.path.exists(path) and holds_dicom(path):  # noqa: PTH110
        return path
    if not found:
        raise MedGPUError(f"There is no image {name}, with any of its suffixes. Check the name and the folder.")
    if len(found) > 1:
        raise MedGPUError(f"{name} could be {' or '.join(map(str, found))}. Add the suffix.")
    return found[0]


def output_suffix() -> str:
    kind = os.environ.get("FSLOUTPUTTYPE") or "NIFTI_GZ"
    if kind not in _OUTPUT_SUFFIXES:
        raise MedGPUError(f"FSLOUTPUTTYPE is {kind}, which is not written. Set it to {', '.join(_OUTPUT_SUFFIXES)}.")
    return _OUTPUT_SUFFIXES[kind]
