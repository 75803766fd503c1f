import json
import signal
import subprocess
import sys
import time

import nibabel
import numpy as np
import pytest
from support.scanner import EVENTS, export, log_of, small_run, t_of

import napari_medgpu as mg

RUN = small_run()
OPTIONS = ("--events", EVENTS, "--no-motion", "--device", "cpu")


def test_standard_output_has_the_lines_and_nothing_else(medgpu, tmp_path):
    region = np.zeros(RUN.grid_shape, np.uint8)
    region[:3, :4, :4] = 7
    for name, volume in ("run", RUN), ("region", RUN.map_of(region, "region")), ("earlier", small_run(seed=1)):
        mg.save(volume, f"{name}.nii")
    feedback = ("--region", "region.nii", "--classify", "task, rest", "--train-run", "earlier.nii", "--fwhm", 0)
    outcome = medgpu("realtime", "run.nii", "-o", "out", "--no-wait", "--stdout", *OPTIONS, *feedback)
    lines = [json.loads(line) for line in outcome.out.splitlines()]
    assert outcome.code == 0 and lines == log_of(tmp_path / "out") and len(lines) == 30
    assert lines[9]["percent_change"]["7"] == pytest.approx(3, abs=0.3)
    assert np.mean([line["state"] == line["condition"] for line in lines[10:]]) > 0.9


def test_replaying_a_real_run_finds_the_visual_and_the_auditory_cortex(medgpu, data):
    folder = data("fmri/task_av")
    model = ("--events", folder / "events.tsv", "--contrast", "visual", "--contrast", "auditory")
    assert medgpu("realtime", folder / "bold.nii.gz", *model, "-o", "out", "--no-wait").code == 0
    for name, peak in ("visual", (35, 9, 7)), ("auditory", (20, 30, 8)):  # nilearn's
        t = nibabel.load(f"out/{name}/t.nii.gz").get_fdata()
        assert t[peak] > max(8, 0.8 * t.max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent -o out", "does not exist"),
        ("export -o export", "both watched and written to"),
        ("export -o out --speed 2", "--speed needs"),
        ("export/vol_0001.nii -o out", "needs a 4D image"),
        ("export -o out --no-wait --mask out/mask.nii.gz", "is an input"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, medgpu, tmp_path):
    export(RUN, tmp_path / "export", [0])
    mg.save(RUN.map_of(RUN.data[0], "mask"), "out/mask.nii.gz")
    outcome = medgpu(f"realtime {arguments}")
    assert outcome.code == 2 and message in outcome.err.splitlines()[-1]
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["mask.nii.gz"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("blow", ["SIGKILL", "SIGTERM"])
def test_after_a_kill_the_results_are_on_disk_and_starting_again_catches_up(blow, medgpu, tmp_path):
    folder, output = tmp_path / "export", tmp_path / "out"
    export(RUN, folder, range(19))
    command = [sys.executable, "-m", "napari_medgpu.cli", "realtime", folder, "-o", output, "--stdout", *OPTIONS]
    command += ["--series", "newest"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            sent = [json.loads(process.stdout.readline()) for _ in range(19)]
            export(RUN, folder, [19])
            sent.append(json.loads(process.stdout.readline()))
            summary, deadline = {}, time.monotonic() + 60
            while blow == "SIGKILL" and summary.get("volumes") != 20 and time.monotonic() < deadline:
                time.sleep(0.02)
                if (output / "result.json").exists():
                    summary = json.loads((output / "result.json").read_text())["summary"]
            process.send_signal(getattr(signal, blow))
            assert process.wait(60) == (0 if blow == "SIGTERM" else -signal.SIGKILL)
        finally:
            process.kill()
    assert log_of(output) == sent and [line["stale"] for line in sent] == [True] * 19 + [False]
    np.testing.assert_allclose(mg.load(output / "t.nii.gz").data, t_of(RUN, range(20)), atol=2e-3)

    export(RUN, folder, range(20, 30))
    again = medgpu("realtime", folder, "-o", output, "--stdout", "--no-wait", *OPTIONS)
    assert log_of(output) == sent + [json.loads(line) for line in again.out.splitlines()]
    assert [line["index"] for line in log_of(output)] == list(range(30))
    np.testing.assert_allclose(mg.load(output / "t.nii.gz").data, t_of(RUN), atol=2e-3)
