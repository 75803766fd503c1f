"""Finding the series among files. Messages never hold a path, since folders are often named after patients."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from napari_medgpu.io.dicom.cardiac import joined
from napari_medgpu.io.dicom.images import Image, image_in
from napari_medgpu.io.dicom.planes import Damaged
from napari_medgpu.io.dicom.signature import sift


def series_in(files: Iterable[Path]) -> tuple[list[list[Image]], list[str]]:
    """The images of each series, without copies, and what is wrong with files whose series cannot be told."""
    series: dict[object, dict[object, Image]] = defaultdict(dict)
    found, blank = sift(files)
    unknown = Counter(["is blank or cannot be read"] * blank)
    for file in found:
        try:
            image = image_in(file)
        except Damaged as error:
            unknown[str(error)] += 1
            continue
        if image is not None:
            series[key_of(image)].setdefault((image.uid or file, _slot(image)), image)
    listed = [own for images in series.values() for own in _by_folder(list(images.values()))]
    for images in listed:
        images.sort(key=lambda image: image.instance or 0)
    listed.sort(key=lambda images: (images[0].study[0], images[0].series_number or 0))
    faults = [
        f"A DICOM file in the folder {cause}{f', like {count - 1} more' * (count > 1)}, so a series may lack images. "
        "Copy the folder again."
        for cause, count in unknown.items()
    ]
    return joined(listed), faults


def key_of(image: Image) -> tuple[object, ...]:
    """What the images of a series share."""
    return image.series or (image.path.parent, image.study), image.series_number, image.private


def _slot(image: Image) -> tuple[object, ...]:
    """What no two images of a series share."""
    if not image.planes:
        return (image.instance,)
    plane = image.planes[0]
    corner = None if plane.corner is None else plane.corner.tobytes()
    when = (image.acquisition, plane.time_index, plane.clock, plane.trigger_time, plane.cardiac_percent)
    return image.instance, corner, *when, plane.echo_time, plane.component, plane.b_value


def _by_folder(images: list[Image]) -> list[list[Image]]:
    """A series for each folder, if folders hold different images for one slot, as after careless anonymising."""
    if len(set(map(_slot, images))) == len(images):
        return [images]
    folders: dict[Path, list[Image]] = defaultdict(list)
    for image in images:
        folders[image.path.parent].append(image)
    return list(folders.values())
