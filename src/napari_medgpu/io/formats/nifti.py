"""Reading NIfTI-1, NIfTI-2 and Analyze files, and writing NIfTI. nibabel interprets the header."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.formats import intents, voxels
from napari_medgpu.io.formats.faults import AGAIN, parsing
from napari_medgpu.io.formats.headers import header_for, volume_from
from napari_medgpu.io.formats.nifti_extension import extension_bytes, read_extension
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.metadata.known_text import LONGEST_TEXT, with_known_text
from napari_medgpu.io.names import beside, halves, image_suffix, stem


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    header_path, data_path = halves(path)
    is_single = header_path == data_path
    image = _open(header_path, single=is_single)
    if isinstance(image, nibabel.Nifti1Pair) and int(image.header["intent_code"]) in intents.SURFACES:
        raise MedGPUError(f"{path} is a CIFTI file, whose values are on no grid. Take its volume out with wb_command.")
    proxy = image.dataobj
    shape = tuple(proxy.shape[::-1])
    packing = voxels.packing_of(data_path)
    if colour := proxy.dtype.names:
        values, _ = voxels.stored(
            data_path, (*shape, len(colour)), np.dtype("u1"), allocator, packing, skip=proxy.offset
        )
        data = np.moveaxis(values.reshape(*(1, 1, 1, 1)[len(shape) :], *values.shape), -1, 0)
    else:
        values, _ = voxels.stored(data_path, shape, proxy.dtype, allocator, packing, skip=proxy.offset)
        data = voxels.scaled(values, allocator, proxy.slope, proxy.inter)
    with np.errstate(all="ignore"):
        volumes = split(data, stem(path), partial(volume_from, image), allocator, colour=bool(colour))
    with voxels.opened(header_path, voxels.packing_of(header_path)) as file:
        start = len(file.read(image.header.sizeof_hdr))
        text = read_extension(file, image.header.endianness, proxy.offset - start if is_single else LONGEST_TEXT)
    volumes = [with_known_text(volume, text) for volume in volumes]
    patient = image.header["patient_id"].item() if "patient_id" in image.header else b""  # Analyze has one
    return Contents(volumes, [patient.decode("latin-1")])


def _open(path: Path, *, single: bool) -> Any:
    kinds: tuple[Any, ...] = (nibabel.Nifti1Image, nibabel.Nifti2Image)
    if not single:
        kinds = (nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.Spm2AnalyzeImage)
    with voxels.opened(path, voxels.packing_of(path)) as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    kind = next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)
    if kind is None:
        raise MedGPUError(f"{path} is not a NIfTI or Analyze image, or its header is cut short. {AGAIN}")
    bare = nibabel.FileHolder(fileobj=io.BytesIO(start[: kind.header_class.sizeof_hdr] + bytes(4)))  # no extensions
    matrix = nibabel.FileHolder(str(beside(path, ".mat")))  # where SPM keeps an Analyze affine
    log = nibabel.imageglobals.logger
    log.addFilter(silence := lambda record: False)  # it would print each fault, beside our own message
    try:
        with parsing(path, "NIfTI or Analyze"):
            return kind.from_file_map({"image": bare, "header": bare, "mat": matrix}, mmap=False)
    finally:
        log.removeFilter(silence)


def write(volume: Volume, path: Path, stage: Stage) -> None:
    """Write `volume` as the NIfTI file or pair that the suffix of `path` asks for."""
    suffix = image_suffix(path)
    pair = not suffix.startswith(".nii")
    create = partial(voxels.created, size=volume.data.nbytes, compress=suffix.endswith(".gz"))
    data = volume.data
    dtype = voxels.stored_type(volume.data)
    if intents.holds_colour(volume) and dtype == np.uint8:
        data = data.transpose(1, 2, 3, 0)
        header = header_for(volume, np.dtype([(channel, "u1") for channel in "RGBA"[: volume.n_frames]]), pair=pair)
    else:
        header = header_for(volume, dtype, pair=pair)
    extension = extension_bytes(volume)
    if pair:
        files = {
            half: path if suffix.startswith(half) else beside(path, half + suffix[4:]) for half in (".hdr", ".img")
        }
        with create(stage(files[".hdr"])) as file:
            file.write(header.binaryblock + (extension if any(extension) else b""))
    elif str(getattr(volume.data, "filename", "")) == str(stage(path)):  # the voxels are mapped onto it already
        header.set_data_offset(volume.data.offset)
        with stage(path).open("r+b") as file:
            file.write(header.binaryblock + extension_bytes(volume, volume.data.offset - header.sizeof_hdr))
        return
    else:
        header.set_data_offset(header.sizeof_hdr + len(extension))
    with create(stage(files[".img"] if pair else path)) as file:
        if not pair:
            file.write(header.binaryblock + extension)
        voxels.write_values(file, data, dtype)
