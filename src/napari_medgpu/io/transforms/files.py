"""Reading and writing a transform, in whichever format its name and contents say."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.tables.text import read_table_text
from napari_medgpu.io.transforms import freesurfer, fsl, itk, itk_hdf5

_HDF5 = (".h5", ".hdf5")
_NIFTI = (".nii", ".nii.gz")
SUFFIXES = (*_HDF5, ".tfm", ".mat", ".fsl", ".lta")
_ITK_TEXT = "#Insight Transform File"
_FAULTS = OSError, EOFError, ValueError, KeyError, IndexError, TypeError, zlib.error, ImageFileError, HeaderDataError


def is_transform(path: Path) -> bool:
    """Whether a file is named like a transform, or is a NIfTI file of vectors that is named like a warp."""
    name = path.name.lower()
    if name.endswith(SUFFIXES):
        return True
    try:
        if name.endswith(".txt"):
            return _ITK_TEXT in read_table_text(path)
        if name.endswith(_NIFTI):
            return "warp" in name and _intent(path) == itk.VECTOR_INTENT
    except (MedGPUError, OSError, EOFError, zlib.error, struct.error):
        pass
    return False


def read_transforms(path: Path, moving: Grid | None = None, fixed: Grid | None = None) -> list[Transform]:
    """The transform in a file, or one for each frame of a run. FSL's files need the grids of their images."""
    if not path.is_file():
        raise MedGPUError(f"The transform {path} does not exist. Check the name and the folder.")
    name = path.name.lower()
    with _reading(path):
        if name.endswith(_HDF5):
            return itk_hdf5.read(path)
        if name.endswith(_NIFTI):
            import nibabel

            image = nibabel.load(path)
            assert isinstance(image, nibabel.Nifti1Image)
            is_fsl = image.ndim == 4 or image.header["intent_code"] in fsl.INTENTS
            return [fsl.read_warp(image, path, moving, fixed) if is_fsl else itk.read_warp(image)]
        if itk.is_matlab(path):
            return [itk.read_matlab(path)]
        text = read_table_text(path)
        if _ITK_TEXT in text:
            return itk.parse_text(text)
        if name.endswith(".lta"):
            return [freesurfer.parse(text)]
        return [fsl.parse_matrix(text, path, moving, fixed)]


def with_grids(transform: Transform, moving: Grid | None, fixed: Grid | None) -> Transform:
    """`transform` with the grids that the user gave, in the place of any that its file holds."""
    return replace(transform, moving=moving or transform.moving, fixed=fixed or transform.fixed)


def write_transform(transform: Transform, path: Path) -> None:
    name = path.name.lower()
    if not name.endswith((*SUFFIXES, *_NIFTI, ".txt")):
        raise MedGPUError(
            f"Cannot tell a transform's format from {path}. End it with .h5, .mat, .tfm, .fsl, .lta or .nii.gz."
        )
    if not (transform.is_linear or name.endswith((*_HDF5, *_NIFTI))):
        raise MedGPUError(f"{path} could hold only a matrix, and this transform is deformable. End it with .h5.")
    if name.endswith((".fsl", ".lta", *_NIFTI)) and not (
        transform.fixed and (transform.moving or name.endswith(_NIFTI))
    ):
        raise MedGPUError(
            f"{path} needs the grids of the transform's images, which it does not record. "
            "Give them when it is made or loaded, as moving= and fixed=."
        )
    with writing(path) as stage:
        file = stage(path)
        if name.endswith(_HDF5):
            itk_hdf5.write(transform, file)
        elif name.endswith(_NIFTI):
            content = itk.warp_image(transform).to_bytes()
            file.write_bytes(gzip.compress(content, 1, mtime=0) if name.endswith(".gz") else content)
        elif name.endswith(".mat"):
            itk.write_matlab(transform, file)
        else:
            texts = {".fsl": fsl.matrix_text, ".lta": freesurfer.text_of}
            file.write_text(texts.get(path.suffix.lower(), itk.text_of)(transform), encoding="ascii", newline="\n")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MedGPUError as error:
        if str(path) in str(error):
            raise
        raise MedGPUError(f"{path}: {error}") from None
    except _FAULTS as error:
        cause = str(error).partition("\n")[0][:100]
        raise MedGPUError(
            f"{path} is damaged, or holds no transform ({cause}). Check that it is the right file."
        ) from error


def _intent(path: Path) -> int:
    with gzip.open(path) if path.name.lower().endswith(".gz") else path.open("rb") as file:
        header = file.read(70)
    for order in "<>":
        if struct.unpack_from(f"{order}i", header)[0] == 348:
            return int(struct.unpack_from(f"{order}h", header, 68)[0])
    return 0
