"""A group's maps as one stack, with whose each one is and the voxels that all of them cover."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from napari_medgpu.core.known import Known
from napari_medgpu.core.result import Record
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.zeros import solid_part
from napari_medgpu.io import as_stack, as_volume
from napari_medgpu.io.inputs import members_of
from napari_medgpu.io.metadata.layer_names import without_number
from napari_medgpu.stats.designs import tokens
from napari_medgpu.stats.designs.repeats import numbered
from napari_medgpu.stats.designs.subjects import before_subject, map_names, subject_label, without_run
from napari_medgpu.stats.group.common_space import check_one_grid
from napari_medgpu.stats.group.coverage import gaps_in
from napari_medgpu.stats.group.voxels import Voxels

_REACH_IN_FWHM = 1.75  # four standard deviations, where smoothing ends


@dataclass(frozen=True, eq=False)
class GroupMaps:
    stack: Volume
    members: list[Known]
    names: list[str]
    """Empty for the frames of a 4D image."""
    subjects: np.ndarray
    """Each map's subject as a number, as far as the maps themselves tell."""
    has_namesakes: bool
    """Whether one subject's label is on files that may be two people's: of one name, or with other words before it."""
    origins: list[Path]
    """The files that the maps descend from."""

    @classmethod
    def of(cls, maps: Image | Sequence[Image]) -> "GroupMaps":
        if isinstance(maps, list | tuple):
            listed = [as_volume(item, f"maps[{number}]") for number, item in enumerate(maps)]
        else:
            listed = [as_volume(maps, "maps")]
        check_one_grid(listed)
        stack = as_stack(listed, "maps")
        stack.require_frames(2, "a group test", "Give one map for each subject.")
        names = map_names([(item.name, item.origin, item.n_frames) for item in listed])
        if any(name.startswith("maps[") for name in names):
            names = [""] * stack.n_frames
        members = members_of(stack, stack)
        files = [item for item in listed for _ in range(item.n_frames)]
        _check_one_quantity(members, files)
        subjects = numbered([_whose(members[n], names[n], files[n]) or n for n in range(len(files))])
        places: dict[Hashable, set[Hashable]] = defaultdict(set)
        for subject, member, file in zip(subjects, members, files, strict=True):
            places[subject, _likeness(member, file)].add(file.origin)
            places[subject].add(before_subject(file.name))
        shared = {key: label for key, label in stack.known.entities.items() if key == "space"}
        stack = replace(stack, known=Known(entities=shared, history=stack.history))
        origins = [item.origin for item in listed if item.origin]
        return cls(stack, members, names, subjects, any(len(found) > 1 for found in places.values()), origins)

    @property
    def unit(self) -> str:
        return next((member.meaning.unit for member in self.members if member.meaning), "")

    def name_of(self, index: int) -> str:
        return self.names[index] or f"map {index + 1}"

    def warnings_about_subjects(self, design: np.ndarray) -> list[str]:
        """For maps that only their names join, and that may be different people's."""
        for index, subject in enumerate(self.subjects):
            first = int(np.argmax(self.subjects == subject))
            if index != first and (self.has_namesakes or (design[index] != design[first]).any()):
                return [
                    f"Maps such as {self.name_of(first)} and {self.name_of(index)} were taken to be one subject's. "
                    'If they are different people\'s, use subjects="independent" or --subjects independent.'
                ]
        return []

    def check_not_empty(self) -> None:
        """Refuse maps that say they have no data anywhere, whose zeros no option may turn into data."""
        empty = [n for n, known in enumerate(self.members) if known.covered is not None and not known.covered.any()]
        if empty:
            names = tokens.listed([self.name_of(index) for index in empty])
            raise MedGPUError(
                f"{len(empty)} of the maps have no data in any voxel ({names}), as their results' warnings explain. "
                "Leave them out, and their rows of the design."
            )

    def covered_by_all(self, voxels: Voxels, record: Record) -> tuple[np.ndarray, int]:
        """Which of the `voxels` every map covers, and how many are lost by that."""
        mask = voxels.mask
        columns, lacking = gaps_in(self.stack, self.members, self.names, voxels)
        common = np.ones(voxels.values.shape[1], bool)
        common[columns] = ~lacking.any(axis=0)
        if reach_mm := _REACH_IN_FWHM * max(map(_smoothed_as_a_map, self.members)):
            common &= ~self._beside_gaps(mask, columns[lacking.any(axis=0) & ~lacking.all(axis=0)], reach_mm)
        left_out = int((~common).sum())
        if mask is None:  # what no map covers is no loss
            outside = lacking.all(axis=0)
            left_out -= int(outside.sum())
            lacking = lacking[:, ~outside]
        if not left_out:
            return common, 0
        counts = np.count_nonzero(lacking, axis=1)
        worst = f"{self.name_of(int(counts.argmax()))} lacks the most, {counts.max():,}"
        if not common.any():
            raise MedGPUError(
                f"No voxel has data in every map: {worst} of {left_out:,}. Check that map and the mask. "
                'If its zeros are data, use uncovered="keep" or --uncovered keep.'
            )
        record.warn(f"{left_out:,} voxels were left out, since some map has no data there: {worst}.")
        return common, left_out

    def _beside_gaps(self, mask: np.ndarray | None, gaps: np.ndarray, reach_mm: float) -> np.ndarray:
        """The voxels of `mask` that a smoothing of the maps has mixed with a solid gap, which only some maps have."""
        from scipy import ndimage

        places = np.arange(math.prod(self.stack.grid_shape)) if mask is None else np.flatnonzero(mask)
        region = np.zeros(self.stack.grid_shape, bool)
        region.flat[places[gaps]] = True
        if not (solid := solid_part(region)).any():
            return np.zeros(len(places), bool)
        region &= ndimage.maximum_filter(solid, 5)  # with its rounded edges
        return np.asarray(ndimage.distance_transform_edt(~region, self.stack.spacing_mm).ravel()[places] <= reach_mm)


def _smoothed_as_a_map(known: Known) -> float:
    """The width in mm of the smoothing since the analysis that made the map."""
    since = takewhile(lambda step: step.action != "analysed", reversed(known.history))
    return Known(history=tuple(since)).smoothed_mm


def _whose(known: Known, name: str, file: Volume) -> Hashable:
    """A map's subject, by its name or its file's record. A file that is listed twice is one subject's."""
    if file.n_frames > 1:
        return known.identity("sub")
    if label := subject_label(file.name) or subject_label(name):
        return Known(entities={"sub": without_run(label) or label}).identity("sub")
    return known.identity("sub") or without_run(name) or file.path


def _likeness(known: Known, file: Volume) -> Hashable:
    return without_number(file.name), known.identity("ses"), known.entities.get("run"), known.entities.get("task")


def _check_one_quantity(members: Sequence[Known], files: Sequence[Volume]) -> None:
    """A wildcard easily takes in a subject's t map beside its effect."""
    first: dict[str, str] = {}
    for member, file in zip(members, files, strict=True):
        if (meaning := member.meaning) is None:
            continue
        if meaning.kind == "direction":
            raise MedGPUError(f"{file.name} holds directions, which cannot be tested. Leave it out.")
        first.setdefault(f"a {member.quantity}", file.name)
    if len(first) > 1:
        one, other = (f"{name} is {quantity}" for quantity, name in [*first.items()][:2])
        raise MedGPUError(f"The maps are not of one quantity: {one}, and {other}. Give maps of one kind and unit.")
