"""A stack's voxels, in their real units."""

from collections import defaultdict

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from napari_medgpu.compute import free_memory
from napari_medgpu.compute.memory import format_size
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.images import Image, open_dataset
from napari_medgpu.io.dicom.stacks import Stack

_INTEGERS = (np.int16, np.uint16, np.int32)


def voxels(stack: Stack, dataset: pydicom.FileDataset | None = None) -> np.ndarray:
    """(frames, slices, rows, columns), with the last row first, and for colour a further axis of red, green and blue.

    `dataset` is the stack's only file, if it is open.
    """
    shape: tuple[int, ...] = (len(stack.frames), len(stack.frames[0]), *stack.first.image.shape)
    if stack.first.image.colour:
        shape += (3,)
    if (needed := 2 * int(np.prod(shape, dtype=object))) > free_memory():
        raise MedGPUError(f"DICOM series {stack.name} claims {format_size(needed)}, which does not fit in memory.")
    slices = [item for frame in stack.frames for item in frame]
    wanted: dict[Image, list[int]] = defaultdict(list)
    for place, item in enumerate(slices):
        wanted[item.image].append(place)
    stored = None
    for image in wanted:
        values = _decoded(image, dataset, stack.name)
        rows, columns = image.shape
        if across := image.tiles_across:
            values = values.reshape(across, rows, across, columns).swapaxes(1, 2)
        planes = values.reshape(-1, *shape[2:])
        if stored is None:
            stored = np.zeros((len(slices), *shape[2:]), planes.dtype.newbyteorder("="))
        stored = stored.astype(np.result_type(stored, planes), copy=False)
        for place in wanted[image]:
            stored[place] = planes[slices[place].plane.index, ::-1]
    assert stored is not None
    if stack.first.image.colour:
        return stored.reshape(shape)
    scales = np.array([(1, 0) if image.has_lookup_table else (plane.slope, plane.intercept) for image, plane in slices])
    return scaled(stored, *scales.T).reshape(shape)


def file_of(image: Image) -> str:
    """A file's own name may be the patient's."""
    return "A file" if image.instance is None else f"Image {image.instance}"


def _decoded(image: Image, dataset: pydicom.FileDataset | None, name: str) -> np.ndarray:
    """A file's stored values, after its lookup table if it has one."""
    try:
        if (stored := image.stored) is not None:
            values = np.fromfile(image.path, stored.dtype, image.shape[0] * image.shape[1], offset=stored.offset)
            if stored.unused_bits:
                values <<= stored.unused_bits
                values >>= stored.unused_bits
            return values.reshape(image.shape)
        dataset = open_dataset(image.path) if dataset is None else dataset
        values = pixel_array(dataset, allow_excess_frames=False)
        if image.colour:
            return _as_rgb(values, dataset)
        return apply_modality_lut(values, dataset) if image.has_lookup_table else values
    except MemoryError:
        raise
    except Exception:
        raise MedGPUError(
            f"{file_of(image)} of DICOM series {name} has pixels that are damaged, or compressed in a way "
            "that cannot be read. Export the series again, uncompressed."
        ) from None


def _as_rgb(values: np.ndarray, dataset: pydicom.FileDataset) -> np.ndarray:
    """Bytes of red, green and blue. pydicom has already converted YBR."""
    bits = dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
        bits = 16 if values.max() > 255 else 8  # some palettes of 16 bits use only 8
    elif dataset.SamplesPerPixel != 3:
        raise ValueError("neither grey nor colour")
    return (values >> max(bits - 8, 0)).astype(np.uint8)


def scaled(stored: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
    """Rescale each of (planes, rows, columns). `stored` may be overwritten.

    Whole numbers, such as Hounsfield units, take the smallest type that holds them.
    """
    if (slopes == 1).all() and not intercepts.any() and stored.dtype != np.uint16:
        return stored
    dtype = np.result_type(stored.dtype, np.float32)
    if stored.dtype.kind in "iu" and not (slopes % 1).any() and not (intercepts % 1).any():
        ends = np.array([stored.min(axis=(1, 2)), stored.max(axis=(1, 2))]) * slopes + intercepts
        fitting = (kind for kind in _INTEGERS if np.iinfo(kind).min <= ends.min() and ends.max() <= np.iinfo(kind).max)
        dtype = np.dtype(next(fitting, np.float64))
    values = stored.view(dtype) if dtype.itemsize == stored.itemsize else np.empty(stored.shape, dtype)
    if dtype.kind in "iu" and dtype.itemsize == stored.itemsize and (slopes == 1).all():
        if intercepts.any():  # whatever wraps around comes back, since the sums fit the type
            values += intercepts.astype(np.int64).astype(dtype)[:, None, None]
        return values
    with np.errstate(over="ignore"):
        for index, (slope, intercept) in enumerate(zip(slopes, intercepts, strict=True)):
            if intercept:
                values[index] = stored[index] * slope + intercept
            else:
                np.multiply(stored[index], slope, out=values[index], casting="unsafe")
    return values
