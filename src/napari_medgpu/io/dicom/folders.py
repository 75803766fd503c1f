"""Finding the series in a file or a tree. Messages never hold a path, since folders are often named after patients."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.acquisition import with_acquisition
from napari_medgpu.io.dicom.cardiac import joined
from napari_medgpu.io.dicom.following import held_still
from napari_medgpu.io.dicom.images import Image, describe, open_dataset
from napari_medgpu.io.dicom.pixels import file_of
from napari_medgpu.io.dicom.planes import PERCENTAGE, Damaged
from napari_medgpu.io.dicom.quiet import silenced
from napari_medgpu.io.dicom.signature import files_under, is_dicom_file, sift
from napari_medgpu.io.dicom.stacks import AGAIN, name_of, parts_of, stacks_of
from napari_medgpu.io.dicom.volumes import volume_of
from napari_medgpu.volume import Volume


def read(path: Path) -> list[Volume]:
    if path.is_file() and path.name.upper() == "DICOMDIR":
        path = path.parent
    with silenced():
        chosen = None if path.is_dir() else _image(path)
        series, faults = _series(files_under(path) if chosen is None else files_under(path.parent, deep=False))
        series = joined(series)
        if chosen is not None:
            series = [images for images in series if _key(chosen) in map(_key, images)] or [[chosen]]
        volumes: list[Volume] = []
        refusals: list[str] = []
        for images in series:
            volumes += _volumes(images, chosen, refusals)
    if not volumes:
        raise MedGPUError(" ".join([*refusals, *faults][:3]) or "The folder holds no DICOM images. Choose another.")
    if refusals and all(volume.secondary for volume in volumes):  # a localiser must not pass for the scan
        raise MedGPUError(" ".join([*refusals, *faults][:3]))
    main = min(range(len(volumes)), key=lambda index: volumes[index].secondary)
    volumes[main] = replace(volumes[main], notes=(*volumes[main].notes, *refusals, *faults))
    return _named_apart(volumes)


def _image(path: Path) -> Image:
    if not is_dicom_file(path):
        what = "is not a DICOM file" if os.path.exists(path) else "does not exist"  # noqa: PTH110 - it never raises
        raise MedGPUError(f"The file {what}. Check the name and the folder.")
    try:
        image = describe(open_dataset(path), path)
    except Damaged as error:
        raise MedGPUError(f"The DICOM file {error}. {AGAIN}") from None
    if image is None:
        raise MedGPUError("The DICOM file holds a report or another object without pixels. Choose an image.")
    return image


def _key(image: Image) -> tuple[object, ...]:
    return image.series or (image.path.parent, image.study), image.series_number


def _series(files: Iterable[Path]) -> tuple[list[list[Image]], list[str]]:
    """The images of each series, without copies, and what is wrong with files whose series cannot be told."""
    series: dict[object, dict[object, Image]] = defaultdict(dict)
    found, blank = sift(files)
    unknown = Counter(["is blank or cannot be read"] * blank)
    for file in found:
        try:
            image = describe(open_dataset(file), file)
        except Damaged as error:
            unknown[str(error)] += 1
            continue
        if image is not None:
            places = [(str(plane.corner), plane.trigger_time, plane.echo_time) for plane in image.planes[:1]]
            series[_key(image)].setdefault((image.uid or file, image.instance, *places), image)
    listed = [sorted(images.values(), key=lambda image: image.instance or 0) for images in series.values()]
    listed.sort(key=lambda images: (images[0].study[0], images[0].series_number or 0))
    faults = [
        f"A DICOM file in the folder {cause}{f', like {count - 1} more' * (count > 1)}, so a series may lack images. "
        "Copy the folder again."
        for cause, count in unknown.items()
    ]
    return listed, faults


def _volumes(images: list[Image], chosen: Image | None, refusals: list[str]) -> list[Volume]:
    """The volumes of a series, or those that hold the `chosen` file. Why any is left out goes to `refusals`."""
    is_phased = len({plane.cardiac_percent for image in images for plane in image.planes}) > 1
    name = name_of(
        replace(images[0], description=PERCENTAGE.sub("", images[0].description)) if is_phased else images[0]
    )
    if broken := next((image for image in images if image.fault), None):
        refusals.append(f"{file_of(broken)} of DICOM series {name} {broken.fault}. {AGAIN}")
        return []
    if any(image.colour for image in images):
        refusals.append(f"DICOM series {name} holds colour pictures, which are left out. Open them in a DICOM viewer.")
    volumes: list[Volume] = []
    images, moved = held_still(images)
    for words, slices in parts_of(images):
        if chosen is None or any(
            (item.image.uid, item.image.instance) == (chosen.uid, chosen.instance) for item in slices
        ):
            try:
                for stack in stacks_of(slices, f"{name} {words}".strip()):
                    volumes += with_acquisition(volume_of(stack), stack)
            except MedGPUError as error:
                refusals.append(str(error))
            except MemoryError:
                refusals.append(f"DICOM series {name} does not fit in memory. Close other images.")
    if moved and volumes:
        note = f"The slices of {name} follow the head by up to {moved:.2g} mm. All have the first volume's position."
        volumes[0] = replace(volumes[0], notes=(*volumes[0].notes, note))
    return volumes


def _named_apart(volumes: list[Volume]) -> list[Volume]:
    seen: Counter[str] = Counter()
    named = []
    for volume in volumes:
        seen[key := volume.name.casefold()] += 1
        named.append(volume if seen[key] == 1 else replace(volume, name=f"{volume.name} ({seen[key]})"))
    return named
