"""A command in a process of its own, where some imports are put off."""

import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.core import phantom

COMMAND = [sys.executable, "-m", "napari_medgpu.cli"]


def test_what_the_start_passes_over_can_be_used_afterwards():
    script = """
import sys
from napari_medgpu.cli import start
start.import_nibabel_alone(), start.put_off_imports(), start.import_cupy_alone()
import numpy, scipy.special
print(*(name in sys.modules for name in ("pydicom", "scipy.sparse", "unittest")))
import pydicom, scipy.sparse
numpy.testing.assert_allclose(scipy.sparse.eye(2).toarray(), numpy.eye(2))
print("unittest" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"] * 3 + ["True"]


@pytest.fixture
def maps(tmp_path):
    values = np.random.default_rng(0).normal(size=(12, 6, 7, 8)).astype(np.float32)
    mg.save(mg.Volume(values, np.eye(4)), tmp_path / "maps.nii")
    return tmp_path / "maps.nii"


def test_it_gives_the_library_s_numbers(maps, tmp_path, real_device):
    arguments = ["group", maps, "--tfce", "-o", tmp_path / "out", "--device", real_device]
    printed = subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    assert b"Working" not in printed.stderr
    expected = mg.fmri.group_test(maps, inference="tfce", device=real_device)
    for name in "t", "p_fwe", "tfce", "tfce_p_fwe":
        np.testing.assert_allclose(mg.load(tmp_path / "out" / f"{name}.nii.gz").data, expected[name].data, rtol=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress(maps, tmp_path):
    screen, terminal = os.openpty()
    arguments = ["group", maps, "-o", tmp_path / "out", "--device", "cpu"]
    shown = b""
    with subprocess.Popen([*COMMAND, *arguments], stderr=terminal, env=os.environ | {"TERM": "xterm"}) as command:
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as text, suppress(OSError):  # Linux's way to end
            while part := text.read(4096):
                shown += part
    assert command.returncode == 0
    assert b"Working" in shown


def test_a_command_writes_its_tables_without_pandas(maps, tmp_path):
    (tmp_path / "design.csv").write_text("age\n" + "\n".join(map(str, range(20, 32))))
    script = "import sys, napari_medgpu.cli as cli\ntry: cli.main()\nfinally: print('pandas' in sys.modules)"
    arguments = ["group", maps, "--design", tmp_path / "design.csv", "--contrast", "age", "-o", tmp_path / "out"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments, "--device", "cpu"], text=True)
    assert printed.split()[-1] == "False"
    assert mg.load(tmp_path / "out").tables["design_variables"]["age"].tolist() == list(range(20, 32))


ENDING = """
import atexit, sys, threading, time
from napari_medgpu.cli.start import quick_end

class Remains:
    def __del__(self):
        print("taken apart")

remains = Remains()
with quick_end():
    atexit.register(print, "handler")
    threading.Thread(target=lambda: time.sleep(0.2) or print("thread")).start()
    sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize("code", [0, 2])
def test_the_quick_end_keeps_threads_handlers_output_and_the_exit_code(code):
    ended = subprocess.run([sys.executable, "-c", ENDING, str(code)], capture_output=True, text=True, check=False)
    assert ended.returncode == code
    assert ended.stdout.splitlines() == ["thread", "handler"] + ["taken apart"] * bool(code)


def test_a_file_that_a_model_leaves_open_is_written(tmp_path):
    (tmp_path / "model.py").write_text(
        "import sys, sympy, napari_medgpu as mg\nsys.log = open('log.txt', 'w')\nsys.log.write('kept')\n"
        "model = mg.dmri.Model('mine')\nmodel.signal = model.s0 * sympy.exp(-model.b * model.parameter('d', 0, 3e-3))"
    )
    mg.save(phantom.diffusion_scan(), tmp_path / "dwi.nii")
    arguments = ["fit", "model.py", "dwi.nii", "-o", "out", "--device", "cpu"]
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, cwd=tmp_path)
    assert (tmp_path / "log.txt").read_text() == "kept"
