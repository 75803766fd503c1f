"""`medgpu study`, which also follows the convention of BIDS Apps."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import typer

from napari_medgpu.cli.operator_command import OUTPUT, Entry, OperatorCommand, Typed
from napari_medgpu.cli.running import run, warn
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Flag
from napari_medgpu.core.operator import Operator
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.pipeline.study.dry_run import counted
from napari_medgpu.pipeline.study.operator import STUDY
from napari_medgpu.pipeline.study.outcome import Study
from napari_medgpu.pipeline.summary import Outcome
from napari_medgpu.pipeline.workers import client_of

_OUT = Flag("[OUT]", help="The folder for the results, in place of -o.")
_LEVEL = Flag("[participant|group]", help="Do only the subjects, or only the group. By default both.")
_STAGES_AT_ONCE = 3  # on a worker, which computes one and reads, draws or writes the others
_WORKERS_PER_GPU = 4  # a subject keeps a GPU busy for a tenth of the time that it keeps Python
_MOST_PRINTED = 20


class _StudyCommand(OperatorCommand):
    @cached_property
    def operators(self) -> list[Operator]:
        return [STUDY]

    @cached_property
    def entries(self) -> list[Entry]:
        dataset, _, *others = super().entries
        others = [entry for entry in others if entry.flag.name not in (OUTPUT.name, "--level")]
        return [dataset, Entry(_OUT), Entry(_LEVEL), Entry(OUTPUT), *others]

    def description(self) -> str:
        text = super().description().partition("\n\nWrites")[0]
        return (
            f"{text}\n\nWrites BIDS derivatives, summary.tsv, report.html and group/. After a failure it exits with 1."
        )


def command() -> Callable[..., Any]:
    own = _StudyCommand("study")
    return own.function(partial(_perform, own), own.entries)


def _perform(own: _StudyCommand, typed: Typed) -> None:
    words = [typed[flag.name] for flag in (_OUT, _LEVEL) if flag.name in typed]
    if OUTPUT.name in typed:
        words.insert(0, typed[OUTPUT.name])
    if not 1 <= len(words) <= 2 or (OUTPUT.name not in typed and words in (["participant"], ["group"])):
        raise MedGPUError("Give one folder for the results, either after the dataset or with -o.")
    check_choice("The level", level := (words[1:] or ["all"])[0], ("participant", "group", "all"))
    _, options = own.chosen({**typed, OUTPUT.name: words[0]}, 1)
    device = typed.get("--device", "auto")
    scheduler = typed.get("--scheduler")
    count = kinds.Count().from_text("--workers", typed["--workers"]) if "--workers" in typed else None

    @contextmanager
    def workers() -> Iterator[tuple[Any, str]]:
        with client_of(scheduler, device, count, _STAGES_AT_ONCE, per_gpu=_WORKERS_PER_GPU) as client:
            yield client, device if scheduler else device.partition(":")[0]  # a new worker sees one GPU

    def tell(stage: Any, outcome: Outcome) -> None:
        if outcome.row["status"] == "ok" and not outcome.is_reused:
            print(f"{stage.title}: {stage.kind} took {outcome.row['seconds']:.1f} s", flush=True)

    started = time.perf_counter()
    work: Any = partial(STUDY.call, workers=workers, on_stage=tell)
    study: Any = run(work, typed[own.input.name], **options, level=level, device=device)
    if study.description:
        print(study.description)
        return
    _report(study, time.perf_counter() - started)
    if study.failures:
        raise typer.Exit(1)


def _report(study: Study, seconds: float) -> None:
    _list("failed", study.failures)
    _list("left out", study.left_out)
    warn(study.warnings)
    for title, result in study.groups.items():
        for prefix in (
            name.removesuffix("clusters") for name in result.tables if name.rpartition("/")[2] == "clusters"
        ):
            summary = result.summary
            voxels = counted(summary[f"{prefix}significant_{result.settings['inference'][-1]}"], "significant voxel")
            print(f"{title}; {summary[f'{prefix}contrast']}: {voxels} in {summary['subjects']} subjects")
    outcomes = [outcome for outcome in study.outcomes.values() if outcome.row["status"] == "ok"]
    reused = sum(outcome.is_reused for outcome in outcomes)
    warned = sum(bool(outcome.row.get("warnings")) for outcome in outcomes)
    details = ", ".join(
        f"{count:,} {text}" for count, text in ((reused, "done before"), (warned, "with warnings")) if count
    )
    ok = f"{counted(len(outcomes), 'stage')} ok" + (f" ({details})" if details else "")
    print(f"{ok}, {len(study.failures):,} failed, in {seconds:,.1f} s; wrote {study.report}")


def _list(heading: str, texts: Sequence[str]) -> None:
    for text in texts[:_MOST_PRINTED]:
        print(f"{heading}: {text}", file=sys.stderr)
    if len(texts) > _MOST_PRINTED:
        print(f"{heading}: {len(texts) - _MOST_PRINTED:,} more, which the report lists.", file=sys.stderr)
