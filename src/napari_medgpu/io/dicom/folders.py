"""Opening a file or a tree. Messages never hold a path, since folders are often named after patients."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from napari_medgpu.compute import in_threads
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.assembly import series_name, volumes_of
from napari_medgpu.io.dicom.converted import head_start
from napari_medgpu.io.dicom.images import Image, image_in
from napari_medgpu.io.dicom.planes import Damaged, Plane
from napari_medgpu.io.dicom.quiet import silenced
from napari_medgpu.io.dicom.series import key_of, series_in
from napari_medgpu.io.dicom.signature import files_under, is_dicom_file
from napari_medgpu.io.dicom.stacks import AGAIN, parts_of


def read(path: Path) -> list[Volume]:
    if path.is_file() and path.name.upper() == "DICOMDIR":
        path = path.parent
    files = list(files_under(path) if path.is_dir() else files_under(path.parent, deep=False))
    with silenced(), head_start(files) as started:
        chosen = None if path.is_dir() else _image(path)
        series, faults = series_in(files)
        if chosen is not None:
            series = [images for images in series if key_of(chosen) in map(key_of, images)] or [[chosen]]
        opened = in_threads(lambda images: volumes_of(images, chosen, started), series)
    volumes = [volume for own, _ in opened for volume in own]
    refusals = [refusal for _, own in opened for refusal in own]
    if not volumes:
        raise MedGPUError(" ".join([*refusals, *faults][:3]) or "The folder holds no DICOM images. Choose another.")
    if refusals and all(volume.secondary for volume in volumes):  # a localiser must not pass for the scan
        raise MedGPUError(" ".join([*refusals, *faults][:3]))
    main = min(range(len(volumes)), key=lambda index: volumes[index].secondary)
    volumes[main] = replace(volumes[main], notes=(*volumes[main].notes, *refusals, *faults))
    return _named_apart(volumes)


def scans(folder: Path) -> dict[Path, str]:
    """For each scan under `folder`, the path that opens it and its name. See `scans_under`."""
    with silenced():
        series, _ = series_in(files_under(folder))
        found: list[tuple[str, set[Path]]] = []
        for images in series:
            name = series_name(images)
            parts = [(words, slices) for words, slices in parts_of(images) if not _is_accessory(*slices[0])]
            if any(image.fault for image in images):  # opening it will say why
                found.append((name, {image.path for image in images}))
                continue
            by_files = {frozenset(item.image.path for item in slices): words for words, slices in parts}
            found += [(f"{name} {words}".strip(), set(files)) for files, words in by_files.items()]
    holders = [
        {parent for own in {file.parent for file in files} for parent in (own, *own.parents)} for _, files in found
    ]
    counts = Counter(parent for parents in holders for parent in parents)
    paths = {}
    for name, files in found:
        common = Path(os.path.commonpath({file.parent for file in files}))
        own = [parent for parent in (common, *common.parents) if counts[parent] == 1 and parent.is_relative_to(folder)]
        is_together = all(file.parent == common for file in files)
        paths[own[-1] if own else min(files) if is_together else common] = name
    return paths


def _is_accessory(image: Image, plane: Plane) -> bool:
    """Whether an image only accompanies a scan, and so is `secondary` when it is opened."""
    return image.is_localiser or plane.component == "phase" or (image.colour and image.modality != "US")


def _image(path: Path) -> Image:
    if not is_dicom_file(path):
        what = "is not a DICOM file" if os.path.exists(path) else "does not exist"  # noqa: PTH110 - it never raises
        raise MedGPUError(f"The file {what}. Check the name and the folder.")
    try:
        image = image_in(path)
    except Damaged as error:
        raise MedGPUError(f"The DICOM file {error}. {AGAIN}") from None
    if image is None:
        raise MedGPUError("The DICOM file holds a report or another object without pixels. Choose an image.")
    return image


def _named_apart(volumes: list[Volume]) -> list[Volume]:
    seen: Counter[str] = Counter()
    named = []
    for volume in volumes:
        seen[key := volume.name.casefold()] += 1
        named.append(volume if seen[key] == 1 else replace(volume, name=f"{volume.name} ({seen[key]})"))
    return named
