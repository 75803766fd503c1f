"""Real processes are killed, by their ids, and the results are then compared with the truth."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import dask
import psutil
import pytest
from support.cohorts import read_image, write_dwi

from napari_medgpu import MedGPUError, compute
from napari_medgpu.pipeline import cohort, derivatives, task
from napari_medgpu.pipeline.plan import job_for
from napari_medgpu.pipeline.scans import find_scans
from napari_medgpu.pipeline.steps import Step
from napari_medgpu.pipeline.workers import client_of, connect

TENSOR = [Step("dmri.fit", {"model": "tensor"})]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dataset(count):
    truth = {f"sub-{n:02}": 3e-4 + n * 1e-5 for n in range(count)}
    for name, md in truth.items():
        write_dwi(f"study/{name}/dwi/{name}_dwi.nii.gz", md)
    return truth


def finished():
    found = {path.parts[1]: json.loads(path.read_bytes()) for path in Path("out").glob("sub-*/dwi/*provenance.json")}
    return {name: record["row"]["finished"] for name, record in found.items() if record["complete"]}


def check(truth):
    assert {name: read_image(f"out/{name}/dwi/{name}_md.nii.gz").max() for name in finished()} == pytest.approx(
        truth, rel=1e-3
    )
    assert {path.name for path in Path("out").rglob(".*")} == {".medgpu", ".bidsignore"}
    assert [path.name for path in Path("out/.medgpu").iterdir()] == ["lock"]


def jobs_of(count):
    dataset(count)
    return [job_for(scan, TENSOR, Path("out")) for scan in find_scans(["study"], Path("out"), suffix="dwi")]


def test_a_killed_workers_subjects_are_run_again_and_no_others():
    truth, before, most_tasks = dataset(24), {}, []
    with client_of(None, "cpu", 2, threads=2) as client:
        victim = psutil.Process(next(iter(client.run(os.getpid).values())))

        def progress(done, total):
            most_tasks.append(len(client.cluster.scheduler.tasks))
            if done == 8 and not before:
                victim.kill()
                before.update(finished())

        counts = cohort.run_cohort(
            ["study"], Path("out"), TENSOR, scheduler=client.scheduler.address, progress=progress
        )
    assert (counts["ok"], counts["failed"]) == (24, 0)
    assert 8 <= len(before) < 24
    assert before.items() <= finished().items()
    assert max(most_tasks) <= 16  # eight in hand, and some that are being forgotten
    check(truth)


def test_a_scan_that_kills_workers_fails_alone(monkeypatch):
    def deadly(job, device):
        return os._exit(1) if "sub-00" in str(job.scan) else process(job, device)

    truth, process, faults = dataset(3), task.process, {}
    monkeypatch.setattr(cohort, "process", deadly)
    hasty = dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"})  # as if a restart took over 15 s
    with hasty, connect(device="cpu", workers=1) as client:
        client.cluster.scheduler.allowed_failures = 0  # or the worker would start eight times
        address = client.scheduler.address
        cohort.run_cohort(["study"], Path("out"), TENSOR, scheduler=address, on_failure=faults.__setitem__)
    assert [(Path(file).name, "worker died" in fault) for file, fault in faults.items()] == [
        ("sub-00_dwi.nii.gz", True)
    ]
    del truth["sub-00"]
    check(truth)


def test_a_batch_whose_own_workers_are_gone_for_good_ends(monkeypatch):
    dataset(1)
    with connect(device="cpu", workers=1) as client:
        client.sync(client.cluster.workers[0].close)
        monkeypatch.setattr(cohort, "client_of", lambda *_: nullcontext(client))
        with pytest.raises(MedGPUError, match="none could be restarted"):
            cohort.run_cohort(["study"], Path("out"), TENSOR)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_killed_run_leaves_no_process_and_resumes(batch, how):
    truth = dataset(40)
    command = [sys.executable, "-m", "napari_medgpu.cli", "batch", "study", "-o", "out", "--run", "fit tensor"]
    with subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.PIPE, start_new_session=True) as run:
        while len(finished()) < 3 and run.poll() is None:
            time.sleep(0.01)
        family = psutil.Process(run.pid).children(recursive=True)
        for process in [run] if how == "SIGKILL" else [run, *family]:  # Ctrl-C reaches them all
            process.send_signal(getattr(signal, how))
        errors = run.communicate(timeout=60)[1]  # which ends when all that share the pipe have
    if how == "SIGINT":
        assert (run.returncode, errors) == (130, b"")
    before = finished()
    assert 3 <= len(before) < 40
    assert f"40 ok ({len(before)} done before" in batch("study", "--run", "fit tensor").out
    assert before.items() <= finished().items()
    check(truth)


@pytest.mark.parametrize("moves", [0, 1, 3])
def test_files_that_were_only_partly_replaced_are_no_result(monkeypatch, moves):
    (job,) = jobs_of(1)
    task.process(job, "cpu")
    original = job.scan.read_bytes()
    write_dwi(job.scan, 9e-4)
    left, replace = [moves], Path.replace

    def dying(source, target):
        if str(target).endswith(".nii.gz") and "unfinished" not in str(target):
            if not left[0]:
                raise KeyboardInterrupt
            left[0] -= 1
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        task.process(job, "cpu")
    job.scan.write_bytes(original)
    task.process(job, "cpu")
    assert read_image("out/sub-00/dwi/sub-00_md.nii.gz").max() == pytest.approx(3e-4, rel=1e-3)


def test_a_scan_that_changes_while_it_is_worked_on_gives_no_result(monkeypatch):
    (job,), call = jobs_of(1), task.run_chain
    monkeypatch.setattr(task, "run_chain", lambda *arguments: write_dwi(job.scan, noise=1) and call(*arguments))
    assert "changed while" in task.process(job, "cpu").row["error"]
    assert not finished()


def test_a_worker_ends_only_if_its_device_no_longer_answers(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("the launch timed out")

    (job,) = jobs_of(1)
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr(task, "run_chain", fail)
    assert "timed out" in task.process(job, "cpu").row["error"]
    monkeypatch.setattr(compute.Backend, "synchronise", fail)
    with pytest.raises(SystemExit):
        task.process(job, "cpu")


def test_scans_are_read_and_written_while_one_is_computed(monkeypatch):
    jobs, meeting = jobs_of(3), threading.Barrier(3, timeout=60)
    arrived = [threading.Event() for _ in jobs]

    def waiting(function, number):
        def wait(*arguments):
            if threading.current_thread().name == str(number) and not arrived[number].is_set():
                arrived[number].set()
                meeting.wait()
            return function(*arguments)

        return wait

    for number, (module, name) in enumerate([(derivatives, "save"), (task, "run_chain"), (task, "load")]):
        monkeypatch.setattr(module, name, waiting(getattr(module, name), number))
    threads = [threading.Thread(target=task.process, args=(job, "cpu"), name=str(n)) for n, job in enumerate(jobs)]
    for thread, event in zip(threads, arrived, strict=True):
        thread.start()
        assert event.wait(60)
    for thread in threads:
        thread.join()
    assert len(finished()) == 3


def test_a_cluster_that_was_joined_is_left_running_and_empty(batch, scheduler):
    dataset(2)
    assert batch("study", "--run", "fit tensor").code == 0
    with connect(scheduler) as client:
        assert client.submit(abs, -1).result() == 1
        assert not [key for key in client.who_has() if key.startswith("process")]


def test_two_workers_share_one_gpu(batch, gpu):
    truth = dataset(8)
    outcome = batch("study", "--run", "fit tensor", "--device", gpu, "--workers", 2, shared=False)
    assert [row["device"][:6] for row in outcome.rows.values()] == ["cuda:0"] * 8
    check(truth)
