"""Running a chain of steps over a cohort: what is done is passed over, and Dask is given a few scans at a time."""

import itertools
import queue
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.io.atomic import check_writable
from napari_medgpu.io.unfinished import remove_abandoned
from napari_medgpu.pipeline import records
from napari_medgpu.pipeline.cohort_table import cohort_tables, write_cohort_table
from napari_medgpu.pipeline.derivatives import SETTINGS, STUDY_SETTINGS, SUMMARY, check_ours, describe
from napari_medgpu.pipeline.earlier_results import check_earlier_results
from napari_medgpu.pipeline.plan import Job, job_for
from napari_medgpu.pipeline.revisions import mixing_fault
from napari_medgpu.pipeline.scans import Scan, find_scans
from napari_medgpu.pipeline.settings import read_settings
from napari_medgpu.pipeline.steps import Step
from napari_medgpu.pipeline.summary import Outcome, Summary, failure
from napari_medgpu.pipeline.task import process
from napari_medgpu.pipeline.workers import can_get_workers, client_of

if TYPE_CHECKING:
    from distributed import Client

_SCANS_PER_THREAD = 2  # one is in hand while the answer to the other is on its way
_MOST_AT_ONCE = 64
_PATIENCE = 2.0  # s between looks at how many workers there are
_LOST = "The scheduler was lost. Run the command again to resume."
_DYING = "Workers keep dying. Their scans will be tried alone at the end. If memory is short, lower --at-once."
_KILLS_WORKERS = "Its worker died each time that it was tried, even alone. It may need more memory than there is."


def run_cohort(
    inputs: Sequence[str],
    output: Path,
    chain: Sequence[Step],
    *,
    pattern: str | None = None,
    scheduler: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    at_once: int = 4,
    on_failure: Callable[[str, str], object] | None = None,
    progress: ProgressCallback | None = None,
) -> Counter[str]:
    """Run `chain` on each scan that has no such result in `output` yet, and return `Summary.counts`.

    `at_once` is how many scans a new worker holds at once. `on_failure` is given each failed scan's file and fault.
    """
    output = output.absolute()
    at_once = check_count("at_once", at_once, most=_MOST_AT_ONCE)
    check_writable(output, is_folder=True)
    check_ours(output)
    if (output / STUDY_SETTINGS).exists():
        raise MedGPUError(f"{output} holds a study. Run the batch into a new folder.")
    tables = cohort_tables(output, chain)
    succeeded: set[int] = set()
    suffix = next((suffix for step in chain if (suffix := step.declaration.suffix)), "")
    scans = find_scans(inputs, output, suffix=suffix, pattern=pattern, earlier=partial(records.earlier_labels, output))
    counter = Progress(progress, len(scans))
    with taken(output), closing(Summary(output / SUMMARY, scans)) as summary, ExitStack() as stack:
        refusal = mixing_fault(output)
        if not refusal:  # otherwise no scan is computed, and the folder stays as it is described
            check_earlier_results(output, chain, scans)
            if _has_other_settings(output, chain):
                counter.note(f"The last batch in {output} had other settings. A scan's new files replace its old ones.")
            describe(output, chain)

        def report(index: int, outcome: Outcome) -> None:
            summary.add(index, outcome)
            if outcome.row["status"] == "ok":
                succeeded.add(index)
            if on_failure is not None and "error" in outcome.row:
                on_failure(scans[index].file, outcome.row["error"])
            counter.advance()

        jobs = _to_do(scans, chain, output, refusal, report)
        if first := next(jobs, None):
            client = stack.enter_context(client_of(scheduler, device, workers, at_once))
            own = device if scheduler else device.partition(":")[0]  # a new worker sees one GPU
            run_jobs(client, itertools.chain([first], jobs), own, report, counter)
        for table in tables if succeeded else ():
            write_cohort_table(output, table, (scans[index].name for index in sorted(succeeded)))
    return summary.counts


def _to_do(
    scans: Sequence[Scan], chain: Sequence[Step], output: Path, refusal: str, report: Callable[[int, Outcome], None]
) -> Iterator[tuple[int, Job]]:
    """The jobs that need a worker. The other scans are reported on the way."""
    for index, scan in enumerate(scans):
        try:
            job = job_for(scan, chain, output, refusal)
            record = records.read_record(job)
            is_done = records.is_result(record, job, records.stamps(job.inputs))
        except (MedGPUError, OSError) as error:
            # The name of a scan with a fault may be another scan's.
            report(index, failure(error, has_older=not scan.fault and records.has_record(output, scan.name)))
            continue
        if is_done:
            report(index, Outcome(records.row_of(record), is_reused=True))
        elif refusal and not record:
            report(index, failure(MedGPUError(refusal)))
        else:
            yield index, job


def run_jobs(
    client: "Client",
    jobs: Iterable[tuple[int, Job]],
    device: str,
    report: Callable[[int, Outcome], None],
    counter: Progress,
) -> None:
    """Run the jobs on the client's workers. `jobs` is asked again whenever one has ended."""
    # A scan that kills its worker takes the others there with it, so each then gets a try alone.
    for killed in _share_out(client, jobs, device, report, counter):
        for index, job in _share_out(client, [killed], device, report, counter):
            report(index, failure(MedGPUError(_KILLS_WORKERS), has_older=records.has_record(job.output, job.name)))


def _share_out(
    client: "Client",
    jobs: Iterable[tuple[int, Job]],
    device: str,
    report: Callable[[int, Outcome], None],
    counter: Progress,
) -> list[tuple[int, Job]]:
    """Run the jobs. Dask repeats those of a worker that dies; returns those that it has given up for that."""
    from distributed import KilledWorker

    jobs = iter(jobs)
    killed = list[tuple[int, Job]]()
    running: dict[Any, tuple[int, Job]] = {}
    ended = queue.SimpleQueue[Any]()
    while True:
        threads = _threads_of(client)
        if not threads and not can_get_workers(client):
            raise MedGPUError("Every worker has died, and none could be restarted. Run the command again to resume.")
        counter.note("" if threads else "Waiting for a worker.")
        for index, job in itertools.islice(jobs, max(0, _SCANS_PER_THREAD * max(1, threads) - len(running))):
            running[future := client.submit(process, job, device, pure=False, priority=-index)] = index, job
            future.add_done_callback(ended.put)
        if not running:
            return killed
        try:
            index, job = running.pop(future := ended.get(timeout=_PATIENCE))
        except queue.Empty:
            counter.advance(0)
            continue
        try:
            outcome = future.result()
        except KilledWorker:
            if running and not killed:
                counter.note(_DYING)
            killed.append((index, job))
            continue
        except CancelledError as error:
            raise MedGPUError(_LOST) from error
        except Exception as error:  # such as a worker that lacks this package
            outcome = failure(error, has_older=records.has_record(job.output, job.name))
        report(index, outcome)


def _threads_of(client: "Client") -> int:
    try:
        return sum(client.nthreads().values())
    except (OSError, AttributeError, CancelledError) as error:  # a client that is reconnecting has no scheduler
        raise MedGPUError(_LOST) from error


@contextmanager
def taken(output: Path) -> Iterator[None]:
    """Keep other batches out of the folder, and clear it of what killed processes have left."""
    import locket

    scratch = output / records.SCRATCH
    with ExitStack() as stack:
        try:
            scratch.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locket.lock_file(scratch.with_name("lock"), timeout=0))
        except locket.LockError:
            raise MedGPUError(f"Another batch is writing to {output}. Wait for it, or choose another folder.") from None
        except OSError as error:
            if not scratch.parent.is_dir():  # otherwise a file system without locks
                raise MedGPUError(f"Cannot write {output}: {error.strerror}. Choose another place.") from error
        remove_abandoned(output)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield


def _has_other_settings(output: Path, chain: Sequence[Step]) -> bool:
    try:
        return read_settings(output / SETTINGS) != list(chain)
    except MedGPUError:
        return False
