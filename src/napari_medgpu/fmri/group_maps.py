"""A group's maps as one stack, with whose each one is and the voxels that all of them cover."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.common_space import check_one_grid
from napari_medgpu.fmri.coverage import gaps_in
from napari_medgpu.fmri.repeats import numbered
from napari_medgpu.fmri.subjects import map_names, subject_label
from napari_medgpu.io import ImageLike, as_stack, as_volume
from napari_medgpu.io.inputs import members_of
from napari_medgpu.io.layer_names import without_number
from napari_medgpu.known import Known
from napari_medgpu.result import Record
from napari_medgpu.volume import Volume


@dataclass(frozen=True, eq=False)
class GroupMaps:
    stack: Volume
    members: list[Known]
    names: list[str]
    """Empty for the frames of a 4D image."""
    subjects: np.ndarray
    """Each map's subject as a number, as far as the maps themselves tell."""
    has_namesakes: bool
    """Whether one subject's label is on files of one name in different folders, which may be two people's."""

    @classmethod
    def of(cls, maps: ImageLike | Sequence[ImageLike]) -> "GroupMaps":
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
        places = defaultdict(set)
        for subject, member, file in zip(subjects, members, files, strict=True):
            places[subject, _likeness(member, file)].add(file.origin)
        shared = {key: label for key, label in stack.known.entities.items() if key == "space"}
        stack = replace(stack, known=Known(entities=shared, history=stack.history))
        return cls(stack, members, names, subjects, any(len(found) > 1 for found in places.values()))

    @property
    def unit(self) -> str:
        return next((member.meaning.unit for member in self.members if member.meaning), "")

    def name_of(self, index: int) -> str:
        return self.names[index] or f"map {index + 1}"

    def covered_by_all(self, mask: np.ndarray | None, values: Array, record: Record) -> tuple[np.ndarray, int]:
        """Which of the (maps, voxels of `mask`) `values` every map covers, and how many voxels are lost by that."""
        columns, lacking = gaps_in(self.stack, self.members, self.names, mask, values)
        common = np.ones(values.shape[1], bool)
        common[columns] = ~lacking.any(axis=0)
        if mask is None:  # what no map covers is no loss
            lacking = lacking[:, ~lacking.all(axis=0)]
        left_out = int(lacking.any(axis=0).sum())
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


def _whose(known: Known, name: str, file: Volume) -> Hashable:
    """A map's subject, by its name or its file's record. A file that is listed twice is one subject's."""
    if file.n_frames > 1:
        return known.identity("sub")
    if label := subject_label(file.name) or subject_label(name):
        return Known(entities={"sub": label}).identity("sub")
    return known.identity("sub") or file.path


def _likeness(known: Known, file: Volume) -> Hashable:
    return without_number(file.name), known.identity("ses"), known.entities.get("run"), known.entities.get("task")


def _check_one_quantity(members: Sequence[Known], files: Sequence[Volume]) -> None:
    """A wildcard easily takes in a subject's t map beside its effect."""
    first: dict[tuple[str, str], str] = {}
    for member, file in zip(members, files, strict=True):
        if member.meaning is not None:
            first.setdefault((member.meaning.kind, member.meaning.unit), file.name)
    if len(first) > 1:
        one, other = (
            f"{name} is a {kind} map{f' in {unit}' if unit else ''}" for (kind, unit), name in [*first.items()][:2]
        )
        raise MedGPUError(f"The maps are not of one quantity: {one}, and {other}. Give maps of one kind and unit.")
