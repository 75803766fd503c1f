"""A study's output folder: its locks, its description, the group's files and summary.tsv."""

import itertools
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.drawing import figure
from napari_medgpu.io import save
from napari_medgpu.io.atomic import check_writable, writing
from napari_medgpu.io.tables.saved import write_table
from napari_medgpu.pipeline import derivatives
from napari_medgpu.pipeline.bids import Name
from napari_medgpu.pipeline.cohort import taken
from napari_medgpu.pipeline.records import SCRATCH
from napari_medgpu.pipeline.study.dataset.scans import Dataset
from napari_medgpu.pipeline.study.group import Analysis
from napari_medgpu.pipeline.summary import Outcome, Summary

GROUP = "group"
EARLIER = "earlier"
REPORT = "report.html"
FIGURE = "figure.png"

_GROUP_FILES = Path("code", "group.json")
_WAIT_SECONDS = 10  # for the others of an array of jobs, which hold the folder's lock for a moment
_IGNORED = """\
# BIDS has names for preprocessed scans, masks and tissues, but none for the other maps, tables and pictures.
/summary.tsv
/report.html
/group
/group/**
/earlier
/earlier/**
*_provenance.json
*_figure.jpg
*_xfm.*
*_boldref.*
*_boldmap.*
*_statmap.*
*_dwimap.*
*_desc-preproc_dwi.bval
*_desc-preproc_dwi.bvec
*_desc-preproc_fieldmap.*
*_timeseries.tsv
*_design.tsv
*_motion.tsv
*_slices.tsv
*_shells.tsv
"""


def check_folder(output: Path, dataset: Dataset) -> None:
    for given in (dataset.root, dataset.raw):
        within = output.resolve().relative_to(given.resolve()).parts if _is_within(output, given) else None
        if within is not None and (not within or within[0].startswith("sub-")):
            raise MedGPUError(f"{output} is a part of the dataset. Choose another folder, such as derivatives/medgpu.")
    check_writable(output, is_folder=True)
    derivatives.check_ours(output)
    if (output / derivatives.SETTINGS).exists():
        raise MedGPUError(f"{output} holds a batch. Run the study into a new folder.")
    is_ours = (output / SCRATCH.parent).is_dir() or (output / derivatives.STUDY_SETTINGS).exists()
    if not is_ours and (output / REPORT).exists():
        raise MedGPUError(f"{output} has a {REPORT} that no study wrote. Choose another folder for the results.")


def _is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


@contextmanager
def locked(output: Path, subjects: Collection[str] | None) -> Iterator[None]:
    """Take the whole folder, or only these subjects, so that the jobs of a cluster can share it."""
    import locket

    locks = output / SCRATCH.parent
    with ExitStack() as stack:
        try:
            if subjects is None:
                stack.enter_context(taken(output))
                for path in locks.glob("sub-*.lock"):
                    with locket.lock_file(path, timeout=0):
                        pass
            else:
                locks.mkdir(parents=True, exist_ok=True)
                with locket.lock_file(locks / "lock", timeout=_WAIT_SECONDS):
                    for label in subjects:
                        stack.enter_context(locket.lock_file(locks / f"sub-{label}.lock", timeout=0))
        except locket.LockError:
            raise MedGPUError(f"Another study is writing to {output}. Wait for it, or choose another folder.") from None
        except OSError as error:
            if not locks.is_dir():  # otherwise a file system without locks
                raise MedGPUError(f"Cannot write {output}: {error.strerror}. Choose another place.") from error
        yield


def describe(output: Path) -> None:
    derivatives.describe_dataset(output, f"study; see {derivatives.STUDY_SETTINGS.as_posix()}", _IGNORED)


def folder_of(analysis: Analysis, analyses: Sequence[Analysis]) -> Path:
    """Within the output folder."""
    return Path(GROUP, analysis.name if len(analyses) > 1 else "")


def write_group(output: Path, analyses: Sequence[Analysis], question: str) -> Path | None:
    """Put these results in the place of the group's earlier ones. Files that no study wrote stay.

    Earlier results that answer another `question`, or that nothing replaces, are moved to the folder that is returned.
    """
    (output / SCRATCH).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output / SCRATCH, ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        for analysis in analyses:
            _write_analysis(analysis, scratch / folder_of(analysis, analyses))
        files = [path.relative_to(scratch).as_posix() for path in sorted(scratch.rglob("*")) if path.is_file()]
        earlier_question, earlier = _earlier_files(output)
        for file in files:
            if file not in earlier and os.path.lexists(output / file):
                raise MedGPUError(f"{output / file} is of no earlier study, and would be overwritten. Move it.")
        aside = None
        if earlier and (earlier_question != question or not files):
            places = (output / EARLIER / f"group-{number}" for number in itertools.count(1))
            aside = next(place for place in places if not os.path.lexists(place))
        _list_files(output, earlier_question, [*earlier, *files])
        _clear(output, earlier, aside)
        for file in sorted(files, key=lambda file: file.endswith("result.json")):  # it makes the others a result
            _move(scratch / file, output / file)
        _list_files(output, question, files)
    return aside


def _clear(output: Path, files: Sequence[str], aside: Path | None) -> None:
    for file in sorted(files, key=lambda file: not file.endswith("result.json")):
        if aside is None:
            (output / file).unlink()
        else:
            _move(output / file, aside / Path(file).relative_to(GROUP))
    for folder in sorted({parent for file in files for parent in Path(file).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (output / folder).rmdir()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _write_analysis(analysis: Analysis, folder: Path) -> None:
    for result, place in (analysis.result, folder), (analysis.region_test, folder / "by_region"):
        if result is not None:
            save(result, place)
            with suppress(MedGPUError):  # as when many contrasts do not fit one page
                figure(result, place / FIGURE, dpi=150)
    if analysis.regions is not None:
        folder.mkdir(parents=True, exist_ok=True)
        write_table(analysis.regions.tables["regions"], folder / "subject_regions.tsv")


def _earlier_files(output: Path) -> tuple[str, list[str]]:
    """The last group tests' question, and those of their files that are still there."""
    try:
        listing = json.loads((output / _GROUP_FILES).read_bytes())
        question = str(listing["question"])
        files = [file for file in dict.fromkeys(listing["files"]) if file.startswith(f"{GROUP}/")]
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return "", []
    return question, [file for file in files if _is_within(output / file, output / GROUP) and (output / file).is_file()]


def _list_files(output: Path, question: str, files: list[str]) -> None:
    with writing(output / _GROUP_FILES) as stage:
        stage(output / _GROUP_FILES).write_text(json.dumps({"question": question, "files": files}), "utf-8")


@dataclass(frozen=True)
class Line:
    """A row of summary.tsv."""

    name: Name
    file: str
    row: Mapping[str, Any]
    is_reused: bool = False


def write_summary(output: Path, lines: Sequence[Line]) -> None:
    with closing(Summary(output / derivatives.SUMMARY, lines)) as summary:
        for index, line in enumerate(lines):
            summary.add(index, Outcome(line.row, line.is_reused))
