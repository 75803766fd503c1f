"""The generated float32 code of each device, and its cache."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from dmri.truth import noddi_signals, shells, unit_vectors
from hypothesis import given
from hypothesis import strategies as st
from support.nvrtc import compile_for

from napari_medgpu import compute
from napari_medgpu.compute.kernels import with_defines
from napari_medgpu.dmri import code_cache, cpu_maths, levenberg, model_code, noddi, tensor

FORWARD = """
extern "C" __global__ void forward(const float* states, const float* rows, float* out) {
  float hoisted[N_HOISTED];
  prepare(states + 13 * blockIdx.x, hoisted);
  evaluate(hoisted, rows + N_COLUMNS * threadIdx.x, out + 7 * (blockIdx.x * blockDim.x + threadIdx.x));
}
"""


def frames_of(axes):
    first = np.cross(axes, unit_vectors(1, seed=7))
    first /= np.linalg.norm(first, axis=1, keepdims=True)
    return np.stack([axes, first, np.cross(axes, first)], axis=1)


def generated(device, order, gradients, s0, fiso, ndi, kappa, axes):
    """(voxels, measurements, the signal and its six derivatives)."""
    code = noddi.code_at(order)
    states = np.column_stack([s0, fiso, ndi, 1 / (1 + kappa), frames_of(axes).reshape(-1, 9)]).astype(np.float32)
    rows = np.ascontiguousarray(code.tabulate(gradients.bvals / 1000, gradients.bvecs).T)
    with compute.on(device) as backend:
        out = backend.empty((len(states), len(rows), 7))
        if backend.is_gpu:
            kernels = backend.load(code.cuda + FORWARD)
            kernels.launch("forward", len(states), len(rows), backend.upload(states), backend.upload(rows), out)
        else:
            module = code_cache.import_text(code.numba)
            hoisted = np.empty(module.N_HOISTED, np.float32)
            for state, voxel in zip(states, out, strict=True):
                module.prepare(state, hoisted)
                for row, values in zip(rows, voxel, strict=True):
                    module.evaluate(hoisted, row, values)
        return backend.download(out)


def test_signals_match_the_noddi_toolbox(device, data, two_shells):
    reference = np.load(data("dmri/reference/toolbox_forward.npz"))
    ndi, kappa, fiso = reference["ndi_kappa_fiso_mu"][:, :3].T
    axes = reference["ndi_kappa_fiso_mu"][:, 3:]
    out = generated(device, 16, two_shells.gradients, np.ones(len(ndi)), fiso, ndi, kappa, axes)
    assert np.abs(out[..., 0] - reference["signal"]).max() < 1e-4


@pytest.mark.parametrize(("highest_b", "order"), noddi.ORDERS.items())
def test_signals_match_a_sphere_integral_across_the_bounds(device, highest_b, order):
    gradients = shells((5, 300, 1000, highest_b / 2, highest_b), directions=12, references=1)
    kappa, ndi, fiso = (
        grid.ravel() for grid in np.meshgrid([0, 0.01, 0.11, 0.41, 2, 8, 30, 64], [0, 0.5, 1], [0, 0.3, 1])
    )
    axes = np.where(kappa[:, None] == 64, gradients.bvecs[-1], unit_vectors(len(kappa)))  # the series' worst angle
    out = generated(device, order, gradients, np.ones(len(ndi)), fiso, ndi, kappa, axes)
    assert np.abs(out[..., 0] - noddi_signals(gradients, ndi, kappa, fiso, axes)).max() < 2e-5


def test_jacobian_matches_finite_differences_of_the_sphere_integral(device):
    gradients, rng = shells((1000, 2000), directions=10), np.random.default_rng(0)
    point = np.column_stack([rng.uniform((0.5, 0, 0, 0.016), (2, 1, 1, 1), (24, 4)), np.zeros((24, 2))])
    point[:4, 3] = 1 / 65, 1 / 65, 1, 1
    frames = frames_of(unit_vectors(len(point)))

    def signal(s0, fiso, ndi, spread, first, second):
        axes = frames[:, 0] + first[:, None] * frames[:, 1] + second[:, None] * frames[:, 2]
        return s0[:, None] * noddi_signals(gradients, ndi, 1 / spread - 1, fiso, axes)

    s0, fiso, ndi, spread = point.T[:4]
    out = generated(device, 16, gradients, s0, fiso, ndi, 1 / spread - 1, frames[:, 0])
    for index, step in enumerate(1e-6 * np.eye(6)):
        expected = (signal(*(point + step).T) - signal(*(point - step).T)) / 2e-6
        assert np.abs(out[..., 1 + index] - expected).max() < 5e-4 * np.abs(expected).max()


@given(st.floats(-40, 40, width=32))
def test_the_cpu_exponential_is_as_good_as_float32_allows(x):
    assert cpu_maths.exp(np.float32(x)) == pytest.approx(np.exp(x), rel=1.2e-7 * (2 + abs(x)), abs=0)


@given(st.floats(-69, 0))
def test_the_cpu_logarithm_is_as_good_as_float32_allows(x):
    assert cpu_maths.log(np.float32(np.exp(x))) == pytest.approx(x, rel=2e-7, abs=1e-7)


def kernel_source(name):
    if name == "tensor":
        return with_defines(compute.read_source(tensor.SOURCE), tensor.DEFINES)
    return with_defines(levenberg.cuda_source(noddi.code_at(name)), {"LANES": levenberg.LANES})


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", ["tensor", 16, 32])
def test_kernels_compile_and_stay_in_registers(name, architecture):
    log = compile_for(kernel_source(name), architecture)
    assert "registers" in log
    assert not re.search(r"\b[1-9]\d* bytes (stack frame|spill)", log), log


@pytest.mark.parametrize("name", ["tensor", 16])
def test_kernels_have_no_double_arithmetic(name):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed (the nvrtc dependency group)")
    _, program = nvrtc.nvrtcCreateProgram(kernel_source(name).encode(), b"kernels.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_75", b"--std=c++17"])
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    assert b".f32" in ptx and b".f64" not in ptx


def test_a_second_process_neither_derives_nor_compiles():
    levenberg.compile_for_cpu(noddi.code_at(16))
    if not os.access(code_cache.folder(), os.W_OK):
        pytest.skip("needs a cache folder that can be written")
    script = """
import sys
import napari_medgpu.dmri
assert not {"sympy", "numba"} & set(sys.modules)
from napari_medgpu.dmri import code_cache, noddi
assert code_cache.cpu_kernels("levenberg_cpu", noddi.code_at(16).numba).descend.stats.cache_hits
assert "sympy" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_the_cache_is_keyed_on_constants_and_mends_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path)

    def code(parallel):
        return model_code.code_for.__wrapped__("noddi_model", order=2, parallel=parallel, isotropic=3, highest_kappa=8)

    first = code(1.7)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert code(1.7).table == first.table and path.read_bytes() == whole
    assert code(0.6).table != first.table


def test_kernels_run_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path / "file" / "cache")
    module = code_cache.import_text(
        "from napari_medgpu.dmri.cpu_maths import kernel\n@kernel('int64(int64)')\ndef twice(x): return 2 * x"
    )
    assert module.twice(21) == 42
