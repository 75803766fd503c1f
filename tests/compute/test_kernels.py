"""Every kernel in the package compiles for old and new cards, and runs on the host to the CPU path's result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import emulator
from support.kernel_jobs import tiny_jobs
from support.nvrtc import compile_for

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.compute.kernels import signatures


def test_every_kernel_runs_on_the_host_and_compiles_for_turing_and_hopper(emulated):
    emulator.launched.clear()
    for job in tiny_jobs():
        np.testing.assert_allclose(job(emulated), job("cpu"), atol=1e-3)
    for path in Path(mg.__file__).parent.rglob("*.cu"):
        text = compute.read_source(path)
        ran = {name for source, name in emulator.launched if text in source}
        assert ran >= set(signatures(text)) and ran, f"no job in a tiny_*.py launches all the kernels of {path.name}"
        assert len(signatures(text)) == text.count("__global__")
    for source in {source for source, _ in emulator.launched}:
        for architecture in ("sm_75", "sm_90"):
            assert f"for '{architecture}'" in compile_for(source, architecture).log


def test_no_job_mixes_host_and_device_arrays_or_copies_before_its_kernels_end(emulated):
    tests = Path(__file__).parents[1]
    outcome = subprocess.run([sys.executable, "-m", "support.strict"], cwd=tests, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr


SCALE = """extern "C" __global__ void scale(float* values, double factor, int count) {
  if (threadIdx.x < count) values[threadIdx.x] *= factor * SIGN;
}"""


@pytest.mark.parametrize("fixture", ["gpu", "emulated"])
def test_a_launch_converts_numbers_and_refuses_the_wrong_array(request, fixture):
    with compute.on(request.getfixturevalue(fixture)) as backend:
        kernels, values = backend.load(SCALE, SIGN=-1), backend.xp.ones(4, np.float32)
        kernels.launch("scale", 1, 32, values, 2, np.int64(3))
        assert values.tolist() == [-2, -2, -2, 1]
        for wrong in (values.astype(np.float64), values[::2], [1.0]):
            with pytest.raises(TypeError, match=r"scale\(values\) needs"):
                kernels.launch("scale", 1, 32, wrong, 2, 1)
        with pytest.raises(OverflowError):
            kernels.launch("scale", 1, 32, values, 2, np.int64(2**31))
