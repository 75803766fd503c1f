"""Finding the file that names an atlas's regions, and checking it against the labels."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.sidecars import inherited
from napari_medgpu.io.names import stem

_ENDINGS = (".tsv", ".csv", ".txt", ".xml", ".label", ".lut", ".ctab", ".nii.txt", "_LUT.txt", "_labels.txt", ".json")
_FREESURFER_TABLE = "FreeSurferColorLUT.txt"
_OF_FREESURFER = re.compile("aseg|aparc|wmparc")
_OF_FSL = re.compile("prob|labels|Talairach")
_LISTED = 5


def names_files(image: Path) -> list[Path]:
    """The files that may name the regions of an image, the likeliest first."""
    return [file for file in _candidates(image.absolute()) if os.path.isfile(file)]  # noqa: PTH113 - it never raises


def names_beside(image: Path) -> tuple[Path, dict[int, str]] | None:
    """The first of `names_files` that is a table of names, and those names."""
    for file in names_files(image):
        if file.suffix == ".json" and not _may_list_labels(file):
            continue
        from napari_medgpu.io.tables.label_names import NoNamesError, read_label_names

        with suppress(NoNamesError):
            return file, read_label_names(file)
    return None


def with_names_beside(volume: Volume, path: Path) -> Volume:
    """Add the names of a file beside the image, if they fit it. Any image opens, whatever lies beside it."""
    if volume.ndim > 3 or volume.known.kind not in (None, "labels"):
        return volume
    with suppress(MedGPUError):
        if found := names_beside(path):
            return with_names(volume, found[1], found[0].name)
    return volume


def with_names(volume: Volume, names: Mapping[int, str], source: str) -> Volume:
    """Labels with their names, which must name every one."""
    labels = distinct_values(to_host(volume.data))
    labels = labels[np.isfinite(labels) & (labels != 0)].tolist()
    if unnamed := [label for label in labels if label not in names]:
        some = ", ".join(f"{label:.10g}" for label in unnamed[:_LISTED]) + (", ..." if unnamed[_LISTED:] else "")
        raise MedGPUError(
            f"The names in {source} do not match the labels of {volume.name}: {len(unnamed):,} of its {len(labels):,} "
            f"labels have no name ({some}). The names are for {min(names)} to {max(names)}. "
            "Correct them, or give this atlas's own."
        )
    last = max(names)
    if labels and len(labels) == labels[-1] < last and len(names.keys() - {0}) == last:
        note = (
            f"{source} names {last:,} regions, but {volume.name} has only the first {len(labels):,}. "
            "Check that the names are not those of a finer atlas."
        )
        volume = replace(volume, notes=tuple(dict.fromkeys([*volume.notes, note])))
    return volume.knowing(label_names=dict(names))


def distinct_values(values: np.ndarray) -> np.ndarray:
    """`np.unique`, which is quicker for labels once each run of one value is cut to its start."""
    flat = values.ravel(order="K")
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def _may_list_labels(sidecar: Path) -> bool:
    with suppress(OSError), sidecar.open("rb") as file:
        return b'"labels"' in file.read(1 << 20)
    return False


def _candidates(image: Path) -> Iterator[Path]:
    name = stem(image)
    yield from (image.with_name(name + ending) for ending in _ENDINGS)
    if name.endswith("_dseg"):
        yield from reversed(list(inherited(image, "dseg.tsv")))
        yield from _of_bids_atlas(image)
    if name.startswith("Schaefer2018"):
        yield image.with_name(f"{name.partition('_FSLMNI')[0]}.txt")
    if _OF_FREESURFER.search(name):
        yield image.with_name(_FREESURFER_TABLE)
        if home := os.environ.get("FREESURFER_HOME"):
            yield Path(home, _FREESURFER_TABLE)
    if _OF_FSL.search(name) or image.parent.parent.name == "atlases":
        yield from _of_fsl(image)


def _of_bids_atlas(image: Path) -> Iterator[Path]:
    """One table serves an atlas at every resolution and in every space."""
    parts = [part for part in stem(image).split("_") if not part.startswith(("res-", "space-"))]
    yield image.with_name("_".join(parts) + ".tsv")


def _of_fsl(image: Path) -> Iterator[Path]:
    """The XML files, in the image's folder or the one above, that list it at any threshold."""
    name = re.sub("thr[0-9]+", "thr[0-9]+", re.escape(stem(image)))
    wanted = re.compile(os.fsencode(rf"[/>]{name}(\.nii(\.gz)?)?\s*<"))
    for folder in (image.parent, image.parent.parent):
        with suppress(OSError):
            for file in filter(Path.is_file, sorted(folder.glob("*.xml"))):
                with file.open("rb") as opened:
                    if wanted.search(opened.read(1 << 14)):
                        yield file
