"""The events of a task: BIDS tables, FSL's three-column files, and block designs written as text."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_gap, is_number
from napari_medgpu.io.tables.fsl_design import as_matrix
from napari_medgpu.io.tables.table import Table, read_table, table_from_frame
from napari_medgpu.io.tables.text import as_path, read_numbers

Events: TypeAlias = np.ndarray
"""(events, 3): onset and duration in seconds, and amplitude."""

BASELINES = ("rest", "off", "baseline", "fixation")
_UNNAMED = "task"
_BLOCK = re.compile(
    r"(?P<name>[^\W\d][\w -]*?)[\s:=]+(?P<after>\d*\.?\d+)\s*s?|(?P<before>\d*\.?\d+)\s*s?\s+(?P<last>[^\W\d][\w -]*)"
)
_MOST_BLOCKS = 100_000
_LATE = 0.05  # of a run: events that start no later than this after its end are put down to an early stop


def events_of_runs(given: Any, runs: Sequence[tuple[str, float]], warnings: list[str]) -> list[dict[str, Events]]:
    """Each run's conditions. `runs` holds their names and their lengths in seconds.

    With several runs a list has an item for each, and anything else serves them all.
    """
    each = [given] * len(runs)
    if len(runs) > 1 and isinstance(given, list | tuple):
        if len(given) != len(runs):
            raise MedGPUError(f"There are {len(runs)} runs, but {len(given)} sets of events. Give one for each run.")
        each = list(given)
    found = [read_events(own, *run, warnings) for own, run in zip(each, runs, strict=True)]
    if len(runs) > 1 and all(len(own) == 1 for own in found) and len({name for own in found for name in own}) > 1:
        warnings.append(
            "Each run has a single condition, and they differ: "
            + ", ".join(f"{next(iter(own))} in {name}" for own, (name, _) in zip(found, runs, strict=True))
            + ". If that is not meant, name the conditions of each run."
        )
    return found


def read_events(given: Any, run: str, seconds: float, warnings: list[str]) -> dict[str, Events]:
    """The conditions of a run that lasts `seconds`, checked against that."""
    conditions: dict[str, Events] = {}
    for name, events in _listed(given, seconds, warnings):
        name = f"condition_{name}" if is_number(name) else name  # in a contrast, it would be a weight
        conditions[name] = np.vstack([conditions.get(name, events[:0]), events[events[:, 2] != 0]])
    spellings: dict[str, str] = {}
    for name in conditions:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().strip("."), name)) != name:
            warnings.append(
                f"{other!r} and {name!r} count as two conditions of {run}. If they are one, spell it alike."
            )
    rows = np.vstack([np.empty((0, 3)), *conditions.values()])
    if not len(rows):
        raise MedGPUError(f"There are no events for {run}. Check the file, or the block design.")
    onsets, durations, _ = rows.T
    lasting = f"{run} lasts {seconds:g} s"
    if durations.min() < 0:
        raise MedGPUError(f"An event of {run} has a duration of {durations.min():g} s. Give 0 or more.")
    if onsets.max() > (1 + _LATE) * seconds:
        in_ms = 10 * seconds < onsets.max() <= 1000 * seconds
        remedy = (
            "They seem to be in ms: give them in seconds." if in_ms else "Check the TR, and that they are this run's."
        )
        late = (onsets >= seconds).sum()
        raise MedGPUError(
            f"{lasting}, but {late} of its {len(rows)} events start after its end, up to {onsets.max():g} s. {remedy}"
        )
    if durations.max() > (1 + _LATE) * seconds:
        raise MedGPUError(f"{lasting}, but an event lasts {durations.max():g} s. If that is in ms, give it in seconds.")
    if onsets.min() < -seconds:
        raise MedGPUError(f"{lasting}, but an event starts at {onsets.min():g} s. Count from the first volume.")
    if durations.min() == 0 < durations.max():
        warnings.append(
            f"{(durations == 0).sum()} of the {len(rows)} events of {run} last 0 s. Such an event counts as a fiftieth "
            "of a TR, so its effect is not comparable with the others'. To compare them, give it a duration."
        )
    if late := (onsets >= seconds).sum():
        warnings.append(f"{lasting}; {late} of its events start after its end, and were left out.")
    elif len(rows) > 2 and (onsets + durations).max() < seconds / 2:
        warnings.append(f"{lasting}, but its events end at {(onsets + durations).max():g} s. Are they in seconds?")
    return {
        name: events[events[:, 0] < seconds] for name, events in conditions.items() if (events[:, 0] < seconds).any()
    }


def _listed(given: Any, seconds: float, warnings: list[str]) -> list[tuple[str, Events]]:
    if hasattr(given, "columns") and hasattr(given, "index"):
        return _from_table(table_from_frame(given, "the events table"), warnings)
    if isinstance(given, Mapping):
        if "onset" in given:
            import pandas

            try:
                return _listed(pandas.DataFrame(given), seconds, warnings)
            except (TypeError, ValueError) as error:
                raise MedGPUError("The events' columns are not lists of one length. Give a value for each.") from error
        return [(str(name).strip(), _of_condition(str(name), own, seconds, warnings)) for name, own in given.items()]
    if isinstance(given, list | tuple):
        return [item for own in given for item in _listed(own, seconds, warnings)]
    if isinstance(given, np.ndarray):
        return [(_UNNAMED, _of_condition(_UNNAMED, given, seconds, warnings))]
    if not isinstance(given, str | os.PathLike):
        raise MedGPUError(f"events must be a file, a table, a dict or a block design, not {type(given).__name__}.")
    path = as_path(given)
    if isinstance(given, str) and not os.path.exists(path) and not re.search(r"[/\\]|\.[a-zA-Z]\w*$", given):  # noqa: PTH110
        return _from_blocks(given, seconds)
    if (table := read_table(path)) is not None:
        return _from_table(table, warnings)
    return [(path.stem, _three_columns(read_numbers(path, columns=3), str(path)))]


def _of_condition(name: str, given: Any, seconds: float, warnings: list[str]) -> Events:
    if isinstance(given, str | os.PathLike) or hasattr(given, "columns"):
        found = _listed(given, seconds, warnings)
        if len(found) > 1:
            raise MedGPUError(f"The events given for {name} hold {len(found)} conditions. Give them without a name.")
        return np.vstack([np.empty((0, 3)), *(events for _, events in found)])
    return _three_columns(as_matrix(given, f"The condition {name}"), f"The condition {name}")


def _three_columns(rows: np.ndarray, source: str) -> Events:
    if rows.ndim != 2 or rows.shape[1] not in (2, 3) or not np.isfinite(rows).all():
        raise MedGPUError(f"{source} must have a row of finite numbers for each event: onset, duration and amplitude.")
    return np.pad(rows, [(0, 0), (0, 3 - rows.shape[1])], constant_values=1)


def _from_table(table: Table, warnings: list[str]) -> list[tuple[str, Events]]:
    named = {re.sub(r"[ -]", "_", name.lower()): name for name in table.columns}
    for needed in ("onset", "duration"):
        if needed not in named:
            raise MedGPUError(
                f"{table.name} has no column {needed!r}. Events need onset and duration, in seconds, and may have "
                "trial_type and modulation. A ready design matrix is given as the design instead."
            )
    kinds = table.columns[named["trial_type"]] if "trial_type" in named else [_UNNAMED] * len(table)
    if "trial_type" not in named:
        for name in table.columns:
            if not table.is_numeric(name) and len(set(table.columns[name])) > 1:
                warnings.append(f"{table.name} has no trial_type, so all its events are one condition, {_UNNAMED!r}.")
                break
    typed = [row for row, kind in enumerate(kinds) if not is_gap(kind)]
    if len(typed) < len(table):
        warnings.append(f"{len(table) - len(typed)} events of {table.name} have no trial_type, and were left out.")
    table = table.take(typed)
    labels = np.array([kinds[row] for row in typed])
    columns = [
        table.numbers(named[name], remedy="Fill it in.")
        for name in ("onset", "duration", "modulation")
        if name in named
    ]
    events = _three_columns(np.column_stack(columns), table.name)
    return [(str(label), events[labels == label]) for label in dict.fromkeys(labels)]


def _from_blocks(text: str, seconds: float) -> list[tuple[str, Events]]:
    """A cycle such as "rest 20, faces 20, rest 20, houses 20", which repeats to the end of the run."""
    found = [_BLOCK.fullmatch(part.strip()) for part in re.split(r"[,;\n]", text) if part.strip()]
    blocks = [(item["name"] or item["last"], float(item["after"] or item["before"])) for item in found if item]
    if len(blocks) < max(2, len(found)):
        raise MedGPUError(
            f"The events {text[:60]!r} are neither a file nor a block design. Write one cycle of blocks with their "
            "lengths in seconds, such as 'rest 20, faces 20, rest 20, houses 20'."
        )
    starts = np.cumsum([0, *(length for _, length in blocks)])
    if max(length for _, length in blocks) >= seconds or not starts[-1] * _MOST_BLOCKS > seconds * len(blocks):
        raise MedGPUError(f"The blocks {text[:60]!r} do not fit a run of {seconds:g} s. Give their lengths in seconds.")
    return [
        (name, np.array([(onset, length, 1) for onset in np.arange(start, seconds, starts[-1])]).reshape(-1, 3))
        for (name, length), start in zip(blocks, starts, strict=False)
        if name.lower() not in BASELINES
    ]
