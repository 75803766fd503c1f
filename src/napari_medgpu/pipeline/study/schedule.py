"""Running a study's stages on the batch's engine, each as soon as those that it needs have ended."""

import heapq
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from napari_medgpu.compute import Progress
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.pipeline import records
from napari_medgpu.pipeline.cohort import run_jobs
from napari_medgpu.pipeline.plan import Job
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.pipeline.summary import Outcome, failure
from napari_medgpu.pipeline.task import process_here

if TYPE_CHECKING:
    from distributed import Client

NOT_RUN = "not run"
Workers = Callable[[], AbstractContextManager[tuple["Client", str]]]
"""Gives a client, and the device that its workers are to ask for. It is called only if there is work."""

_NO_RESULT = "It has no result for the present scans and settings. Run the participant level."
_FAILURES = records.SCRATCH.with_name("failures")


class Schedule:
    """An iterator of the jobs that can start now. Having run dry, it may have more once another is reported.

    The stages that have a result, or that are not to be `computed`, are reported on the way.
    """

    def __init__(
        self, stages: Sequence[Stage], computed: Callable[[Stage], bool], tell: Callable[[Stage, Outcome], object]
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._stages = stages
        self._computed = computed
        self._tell = tell
        self._rows: dict[str, Any] = {}
        self._running: dict[int, Job] = {}
        self._ready = [index for index, stage in enumerate(stages) if not stage.needs]
        self._followers: dict[str, list[int]] = {}
        for index, stage in enumerate(stages):
            for earlier in stage.needs:
                self._followers.setdefault(earlier.key, []).append(index)

    def __iter__(self) -> Iterator[tuple[int, Job]]:
        return self

    def __next__(self) -> tuple[int, Job]:
        while self._ready:
            index = heapq.heappop(self._ready)  # so that subjects end one after another
            found = self._job_or_outcome(self._stages[index])
            if isinstance(found, Job):
                self._running[index] = found
                return index, found
            self.report(index, found)
        raise StopIteration

    def report(self, index: int, outcome: Outcome) -> None:
        stage = self._stages[index]
        if (job := self._running.pop(index, None)) is not None:
            _keep_failure(job, outcome)
        self.outcomes[stage.key] = outcome
        self._rows[stage.key] = outcome.row
        for follower in self._followers.get(stage.key, ()):
            if all(earlier.key in self._rows for earlier in self._stages[follower].needs):
                heapq.heappush(self._ready, follower)
        self._tell(stage, outcome)

    def run(self, device: str, workers: Workers | None, counter: Progress) -> None:
        """Here, one stage after another, unless there are `workers`."""
        if workers is None:
            for index, job in self:
                self.report(index, process_here(job, device, lambda *_: counter.advance(0)))
        elif first := next(self, None):
            with workers() as (client, device):
                while first:  # a job that was tried alone at the end may have followers
                    run_jobs(client, _Again(first, self), device, self.report, counter)
                    first = next(self, None)

    def _job_or_outcome(self, stage: Stage) -> Job | Outcome:
        if any(self._rows[earlier.key]["status"] == NOT_RUN for earlier in stage.needs):
            return Outcome({"status": NOT_RUN, "error": _NO_RESULT})
        try:
            job = stage.after(self._rows).job()
            record = records.read_record(job)
            stamps = records.stamps(job.inputs)
            is_done = records.is_result(record, job, stamps)
            if not is_done and record and not self._computed(stage):  # the files may only have been copied
                is_done = records.is_result(record, job, records.with_digests(stamps))
        except (MedGPUError, OSError) as error:
            return failure(error, has_older=records.has_record(stage.output, stage.name))
        if is_done:
            return Outcome(records.row_of(record), is_reused=True)
        if self._computed(stage):
            return job
        return _earlier_failure(job) or Outcome({"status": NOT_RUN, "error": _NO_RESULT})


class _Again:
    """The first job and then the schedule's. Unlike `itertools.chain`, it asks a schedule again that has run dry."""

    def __init__(self, first: tuple[int, Job], schedule: Schedule) -> None:
        self._first = [first]
        self._schedule = schedule

    def __iter__(self) -> Iterator[tuple[int, Job]]:
        return self

    def __next__(self) -> tuple[int, Job]:
        return self._first.pop() if self._first else next(self._schedule)


def _keep_failure(job: Job, outcome: Outcome) -> None:
    """Note why a job failed, so that the group level can name the cause."""
    path = job.output / _FAILURES / f"{job.name.prefix}_{job.name.datatype}.json"
    with suppress(OSError, MedGPUError):
        if outcome.row["status"] == "ok":
            path.unlink(missing_ok=True)
            return
        note = {"settings": job.settings, "sources": records.stamps(job.inputs), "row": dict(outcome.row)}
        with writing(path) as stage:
            stage(path).write_text(json.dumps(note), "utf-8")


def _earlier_failure(job: Job) -> Outcome | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads((job.output / _FAILURES / f"{job.name.prefix}_{job.name.datatype}.json").read_bytes())
        if note["settings"] == job.settings and note["sources"] == records.stamps(job.inputs):
            return failure(MedGPUError(str(note["row"]["error"])))
    return None
