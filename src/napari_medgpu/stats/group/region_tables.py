"""A group test of a table of regions: the table as a stack of maps with a voxel for each region, and back."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_medgpu.core.known import Known
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Record, Result
from napari_medgpu.core.tables import Columns, Tables, named_columns
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.known_text import history_from
from napari_medgpu.io.tables.cells import is_gap
from napari_medgpu.io.tables.table import Table
from napari_medgpu.stats.designs.repeats import numbered
from napari_medgpu.stats.designs.subjects import before_subject, subject_label, without_run
from napari_medgpu.stats.group.maps import GroupMaps
from napari_medgpu.stats.group.region_sources import REGIONS, Source, source_of
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.subject_values import SUBJECTS, VALUES

LEAST_COVERAGE = 0.5

_OF_A_MAP = ("scan", "image", "subject", "frame")
_STATISTICS = ("effect", "t", "F", "p_uncorrected", "p_fdr", "p_fwe")
_KEEP = 'To test regions that are covered in part, use uncovered="keep" or --uncovered keep.'


@dataclass(frozen=True, eq=False)
class RegionTable:
    group: GroupMaps
    """Its maps are NaN where a region has no value."""
    labels: list[str]
    names: list[str]
    coverage: np.ndarray
    """(maps, regions)."""

    def testable(self, record: Record, *, takes_parts: bool) -> np.ndarray:
        """For each region, why it cannot be tested, or an empty string."""
        values = self.group.stack.data[:, 0, 0]
        lacking = np.isnan(values)
        partial = ~lacking & (self.coverage < (0 if takes_parts else LEAST_COVERAGE))
        causes = np.where(np.ptp(values, axis=0) == 0, "equal in all maps", "").astype(object)
        for faults, cause in ((partial, "less than half covered in"), (lacking, "no value in")):
            for region in np.flatnonzero(faults.any(axis=0)):
                others = faults[:, region].sum() - 1
                first = self.group.name_of(int(faults[:, region].argmax()))
                causes[region] = f"{cause} {first}" + (f" and {others} more" if others else "")
        if len(left_out := np.flatnonzero(causes)):
            example = f"{self.names[left_out[0]]}: {causes[left_out[0]]}"
            remedy = f" {_KEEP}" if partial.any() else ""
            if len(left_out) == len(causes):
                raise MedGPUError(f"No region can be tested ({example}). Check that map, or leave it out.{remedy}")
            record.warn(f"{len(left_out):,} of {len(causes):,} regions were left out ({example}).{remedy}")
        return causes

    def tabulated(self, result: Result, causes: np.ndarray) -> Result:
        """The result with a table `regions` for each contrast in place of its maps."""
        tables = result.tables.as_held()
        are_whole = all(label.isdecimal() for label in self.labels)
        for prefix in [name.removesuffix("null") for name in tables if name.endswith("null")]:
            columns: dict[str, Any] = {"label": np.array(self.labels, np.int64) if are_whole else self.labels}
            columns["name"] = self.names
            for name in (name for name in _STATISTICS if prefix + name in result):
                columns[name] = np.where(causes == "", result[prefix + name].data.ravel(), np.float32(np.nan))
            columns["significant"] = columns["p_fwe"] <= np.float32(ALPHA)
            columns["status"] = np.where(causes == "", "ok", causes)
            tables[prefix + REGIONS] = {name: np.asarray(values) for name, values in columns.items()}
        tables[VALUES] = self._values_beside(result.tables.columns(SUBJECTS))
        summary = {("regions" if name == "voxels" else name): value for name, value in result.summary.items()}
        return replace(result, maps=ReadOnly({}), tables=Tables(tables), summary=ReadOnly(summary), mask=None)

    def _values_beside(self, subjects: Columns) -> Columns:
        values = zip((f"region_{label}" for label in self.labels), self.group.stack.data[:, 0, 0].T, strict=True)
        return named_columns([*subjects.items(), *values])


def region_table(given: Any, measure: str) -> RegionTable | None:
    """What `regions.measure` or a batch of it gave, or None if `given` is images."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    sources = [source_of(item) for item in items]
    found = [source for source in sources if source is not None]
    if not found:
        return None
    if len(found) < len(items):
        raise MedGPUError("Tables of regions and images cannot be tested together. Give only one or the other.")
    maps: dict[tuple[Any, ...], dict[str, tuple[float, float]]] = {}
    names: dict[str, str] = {}
    quantities: dict[str, str] = {}
    for number, source in enumerate(found):
        _gather(number, source.table, measure, maps, names, quantities)
    if len(quantities) > 1:
        one, other = (f"{name} is a {quantity}" for quantity, name in [*quantities.items()][:2])
        raise MedGPUError(f"The table is not of one quantity: {one}, and {other}. Keep the rows of one.")
    if len(maps) < 2:
        raise MedGPUError(f"{found[0].table.name} holds one map, but a group test needs one for each subject.")
    cells = np.array([[own.get(label, (np.nan, 0)) for label in names] for own in maps.values()])
    stack = Volume(np.ascontiguousarray(cells[:, None, None, :, 0]), name=found[0].name)
    return RegionTable(_group(stack, list(maps), found), list(names), list(names.values()), cells[..., 1])


def _gather(
    number: int,
    table: Table,
    measure: str,
    maps: dict[tuple[Any, ...], dict[str, tuple[float, float]]],
    names: dict[str, str],
    quantities: dict[str, str],
) -> None:
    """Add a table's rows: each map's value and coverage by label, each label's name, and a map of each quantity."""
    columns = table.columns
    if measure == "mean" and measure not in columns and "streamlines" in columns:  # a connectome
        measure = "streamlines"
    region = "label" if "label" in columns else "name"
    if region not in columns or measure not in columns or not columns.keys() & set(_OF_A_MAP):
        raise MedGPUError(
            f"{table.name} is no table of regions: it needs the columns label, {measure}, and image or subject. "
            "Give the table that regions.measure made."
        )
    blank = [""] * len(table)
    owners = zip(*(columns.get(name, blank) for name in _OF_A_MAP), strict=True)
    values = _numbers(table, measure)
    coverage = _numbers(table, "coverage") if "coverage" in columns and measure != "volume_mm3" else np.ones(len(table))
    labels = table.labels(region, "Give every row its region.")
    for row, (owner, label) in enumerate(zip(owners, labels, strict=True)):
        name = columns.get("name", labels)[row]
        if names.setdefault(label, name) != name:
            raise MedGPUError(
                f"Label {label} is both {names[label]!r} and {name!r} in {table.name}. Measure all with one atlas."
            )
        repeat = 0
        while label in maps.setdefault((number, *owner, repeat), {}):  # several images of one name
            repeat += 1
        maps[number, *owner, repeat][label] = values[row], coverage[row]
        if not is_gap(quantity := columns.get("quantity", blank)[row]):
            quantities.setdefault(quantity, owner[1] or owner[2])


def _numbers(table: Table, column: str) -> np.ndarray:
    rows = [row for row, cell in enumerate(table.columns[column]) if not is_gap(cell)]
    values = np.full(len(table), np.nan)
    values[rows] = replace(table, columns={column: table.columns[column]}).take(rows).numbers(column)
    return values


def _group(stack: Volume, keys: list[tuple[Any, ...]], sources: list[Source]) -> GroupMaps:
    """The maps' names and subjects, by the rules for images."""
    stacks = {key[:3] for key in keys if key[4] not in ("", "0")}
    names = []
    members = []
    subjects: list[Any] = []
    for row, (number, scan, image, subject, _, _) in enumerate(keys):
        subject = "" if is_gap(subject) else subject
        is_frame = (number, scan, image) in stacks
        name = "" if is_frame or image == "image" or image.startswith("images[") else image
        if scan:
            name = scan if subject_label(image) else f"{scan}_{image}"
        elif subject and "#" not in subject and not subject_label(name):  # a digest matches no ID
            name = f"{subject}_{name}".rstrip("_")
        label = subject_label(name) or subject.removeprefix("sub-")
        member = Known(entities={"sub": without_run(label) or label} if label else {})
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            member = replace(member, history=history_from(sources[number].histories.get(image, ())))
        names.append(name)
        members.append(member)
        subjects.append(member.identity("sub") or without_run(name) or row)
    places: dict[Any, set[str]] = {}
    for subject, name in zip(subjects, names, strict=True):
        places.setdefault(subject, set()).add(before_subject(name))
    has_namesakes = any(len(found) > 1 for found in places.values())
    files = [source.file for source in sources if source.file]
    return GroupMaps(
        stack, members, names if all(names) else [""] * len(names), numbered(subjects), has_namesakes, files
    )
