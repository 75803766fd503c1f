"""A stack's voxels, in their real units."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import psutil
import pydicom
from pydicom.pixels import pixel_array

from napari_medgpu.compute.memory import format_size
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom import jpeg
from napari_medgpu.io.dicom.images import Image, open_dataset
from napari_medgpu.io.dicom.stacks import Stack

_INTEGERS = (np.int16, np.uint16, np.int32)
_FILES_AT_A_TIME = 128


def voxels(stack: Stack, dataset: pydicom.FileDataset | None = None) -> np.ndarray:
    """(frames, slices, rows, columns), with the last row first. `dataset` is the stack's only file, if it is open."""
    shape = (len(stack.frames), len(stack.frames[0]), *stack.first.image.shape)
    if (needed := 2 * int(np.prod(shape, dtype=object))) > psutil.virtual_memory().total:
        raise MedGPUError(f"DICOM series {stack.name} claims {format_size(needed)}, which does not fit in memory.")
    slices = [item for frame in stack.frames for item in frame]
    wanted: dict[Image, list[int]] = defaultdict(list)
    for place, item in enumerate(slices):
        wanted[item.image].append(place)
    stored = None
    for image, values in _decoded(list(wanted), dataset, stack.name):
        rows, columns = image.shape
        if across := image.tiles_across:
            values = values.reshape(across, rows, across, columns).swapaxes(1, 2)
        planes = values.reshape(-1, rows, columns)
        if stored is None:
            stored = np.zeros((len(slices), *shape[2:]), planes.dtype.newbyteorder("="))
        stored = stored.astype(np.result_type(stored, planes), copy=False)
        for place in wanted[image]:
            stored[place] = planes[slices[place].plane.index, ::-1]
    assert stored is not None
    scales = np.array([(item.plane.slope, item.plane.intercept) for item in slices])
    return _scaled(stored, *scales.T).reshape(shape)


def file_of(image: Image) -> str:
    """A file's own name may be the patient's."""
    return "A file" if image.instance is None else f"Image {image.instance}"


def _decoded(images: list[Image], opened: pydicom.FileDataset | None, name: str) -> Iterator[tuple[Image, np.ndarray]]:
    """Each file's stored values. The kinds of JPEG that pydicom cannot unpack go to dcm2niix, many files at a time."""
    for start in range(0, len(images), _FILES_AT_A_TIME):
        waiting = {}
        for image in images[start : start + _FILES_AT_A_TIME]:
            try:
                dataset = open_dataset(image.path) if opened is None else opened
                if dataset.file_meta.TransferSyntaxUID in jpeg.SYNTAXES:
                    waiting[image] = jpeg.frames_of(dataset)
                    continue
                values = pixel_array(dataset, allow_excess_frames=False)
            except MemoryError:
                raise
            except Exception:
                raise MedGPUError(
                    f"{file_of(image)} of DICOM series {name} has pixels that are damaged, or compressed in a way "
                    "that cannot be read. Export the series again, uncompressed."
                ) from None
            yield image, values
        if waiting:
            yield from zip(waiting, jpeg.unpack(list(waiting.values()), name), strict=True)


def _scaled(stored: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
    """Whole numbers, such as Hounsfield units, take the smallest type that holds them. `stored` may be overwritten."""
    if (slopes == 1).all() and not intercepts.any() and stored.dtype != np.uint16:
        return stored
    dtype = np.result_type(stored.dtype, np.float32)
    if stored.dtype.kind in "iu" and not (slopes % 1).any() and not (intercepts % 1).any():
        ends = np.array([stored.min(axis=(1, 2)), stored.max(axis=(1, 2))]) * slopes + intercepts
        fitting = (kind for kind in _INTEGERS if np.iinfo(kind).min <= ends.min() and ends.max() <= np.iinfo(kind).max)
        dtype = np.dtype(next(fitting, np.float64))
    scaled = stored.view(dtype) if dtype.itemsize == stored.itemsize else np.empty(stored.shape, dtype)
    with np.errstate(over="ignore"):
        for index, (slope, intercept) in enumerate(zip(slopes, intercepts, strict=True)):
            scaled[index] = stored[index] if slope == 1 and not intercept else stored[index] * slope + intercept
    return scaled
