"""The generated float32 code of each device, and its cache."""

import os
import re
import subprocess
import sys

import numba
import numpy as np
import pytest
import sympy
from dmri.truth import bingham_signals, frames, noddi_signals, shells, stick_signals, unit_vectors
from hypothesis import given
from hypothesis import strategies as st
from support.nvrtc import compile_for

from napari_medgpu import compute
from napari_medgpu.compute.kernels import with_defines
from napari_medgpu.dmri import Model, catalogue
from napari_medgpu.dmri.generation import code_cache, model_code
from napari_medgpu.dmri.models import expressions
from napari_medgpu.dmri.solvers import cpu_maths, mcmc, problem, tensor

FORWARD = """
extern "C" __global__ void forward(const float* states, const float* stored, const float* rows, float* out) {
  float hoisted[N_HOISTED], few[N_SIGNAL_HOISTED];
  const float* row = rows + N_COLUMNS * threadIdx.x;
  out += (2 + N_FREE) * (blockIdx.x * blockDim.x + threadIdx.x);
  prepare_signal(stored + N_STORED * blockIdx.x, few);
  signal_at(few, row, out);
  prepare(states + (N_PARAMETERS + 9 * N_AXES) * blockIdx.x, hoisted);
  evaluate(hoisted, row, out + 1);
}
"""
FORWARD_CPU = """
import numba
from napari_medgpu.compute.numba_internals.stack import scratch
N_STATE, N_OUT = N_PARAMETERS + 9 * N_AXES, 1 + N_FREE
@numba.njit(error_model="numpy")
def forward(states, stored, rows, out):
    state, row, values = scratch(N_STATE), scratch(N_COLUMNS), scratch(N_OUT)
    hoisted, few = scratch(N_HOISTED), scratch(N_SIGNAL_HOISTED)
    for voxel in range(len(states)):
        for i in range(N_STATE): state[i] = states[voxel, i]
        prepare(state, hoisted)
        for i in range(N_STORED): state[i] = stored[voxel, i]
        prepare_signal(state, few)
        for m in range(len(rows)):
            for i in range(N_COLUMNS): row[i] = rows[m, i]
            signal_at(few, row, values)
            out[voxel, m, 0] = values[0]
            evaluate(hoisted, row, values)
            for i in range(N_OUT): out[voxel, m, 1 + i] = values[i]
"""
exp_and_log = numba.njit(lambda x: (cpu_maths.exp(x), cpu_maths.log(x)))


def frames_of(axes):
    first = np.cross(axes, unit_vectors(1, seed=7))
    first /= np.linalg.norm(first, axis=1, keepdims=True)
    return np.stack([axes, first, np.cross(axes, first)], axis=1)


def computed(device, code, gradients, parameters, turned):
    """(voxels, measurements, outputs): the sampler's signal, the solver's, and its slopes in the user's units."""
    sizes = np.array([item.size for item in code.layout.parameters])
    states, stored = (
        np.ascontiguousarray(np.column_stack([parameters / sizes, vectors.reshape(len(vectors), -1)]), np.float32)
        for vectors in (turned, turned[:, :, : 1 + code.layout.twists])
    )
    known = dict(zip(code.layout.columns, [gradients.bvals, *gradients.bvecs.T], strict=False))
    rows = np.ascontiguousarray(code.tabulate(known).T, np.float32)
    with compute.on(device) as backend:
        out = backend.empty((len(states), len(rows), 2 + len(code.layout.freedoms)))
        if backend.is_gpu:
            inputs = map(backend.upload, (states, stored, rows))
            backend.load(code.cuda + FORWARD).launch("forward", len(states), len(rows), *inputs, out)
        else:
            code_cache.import_text(code.numba + FORWARD_CPU).forward(states, stored, rows, out)
        out = backend.download(out)
    out[..., 2 : 2 + len(sizes)] /= sizes
    return out


def watson(device, order, gradients, ndi, kappa, fiso, axes):
    """(2, voxels, measurements): the sampler's signal and the solver's."""
    parameters = np.column_stack([np.ones(len(ndi)), ndi, 2 / np.pi * np.arctan2(1, kappa), fiso])
    out = computed(device, catalogue.noddi_code(order), gradients, parameters, frames_of(axes)[:, None])
    return np.moveaxis(out[..., :2], 2, 0)


def sticks_code(sticks=2, gamma=True):
    return model_code.code_for("sticks_model", sticks=sticks, gamma=gamma)


def true_watson(gradients, p, turned):
    return p[:, :1] * noddi_signals(gradients, p[:, 1], 1 / np.tan(np.pi / 2 * p[:, 2]), p[:, 3], turned[:, 0, 0])


def true_ex_vivo(gradients, p, turned):
    tissue = (p[:, 1], p[:, 2], p[:, 2], p[:, 3], turned[:, 0, 0], turned[:, 0, 1], 0.6e-3, 2e-3, p[:, 4])
    return p[:, :1] * bingham_signals(gradients, *tissue)


def true_bingham(gradients, p, turned):
    odi_p = p[:, 2] + p[:, 3] * (1 - p[:, 2])
    return p[:, :1] * bingham_signals(gradients, p[:, 1], p[:, 2], odi_p, p[:, 4], turned[:, 0, 0], turned[:, 0, 1])


def true_sticks(gradients, p, turned):
    count = turned.shape[1]
    return p[:, :1] * stick_signals(gradients, p[:, 1 : 1 + count], turned[:, :, 0], *p.T[1 + count :])


MODELS = {
    "watson": (lambda: catalogue.noddi_code(24), true_watson),
    "ex-vivo": (lambda: catalogue.noddi_code(20, "ex-vivo"), true_ex_vivo),
    "bingham": (lambda: catalogue.noddi_code(None), true_bingham),
    "sticks": (lambda: sticks_code(2, False), true_sticks),
    "gamma": (lambda: sticks_code(3, True), true_sticks),
}


def anywhere(code, count, shares):
    """Parameters at `shares` of their ranges, with an s0 of 1 or so, and frames turned at random."""
    layout, rng = code.layout, np.random.default_rng(0)
    lower, upper = np.array([(0.9, 1.1), *((item.lower, item.upper) for item in layout.parameters[1:])]).T
    parameters = lower + rng.choice(shares, (count, len(lower))) * (upper - lower)
    return parameters, frames(count * len(layout.axes) // (1 + layout.twists)).reshape(count, -1, 3, 3)


def test_every_supported_function_and_its_slope_are_sympys(device):
    model = Model()
    p, b = model.parameter("p", 0, 1), model.b
    x = p * (b + 500) / 2000
    terms = [getattr(sympy, name)(x) for name in (*expressions.FUNCTIONS, "tan", "cot") if name != "atan2"]
    terms += [sympy.atan2(x, -b / 900), abs(x - 0.3), sympy.Min(x, 0.4), sympy.Max(x, 0.2), x**0.3, x**-1.5, x**p, 2**x]
    terms += [(x + 0.4) ** 40, sympy.exp(70 + x) * sympy.erfc(8.3 + x), sympy.log(1e-30 + sympy.exp(-60 - x))]
    terms += [sympy.Piecewise((x, sympy.Eq(b, 0) | (p > 0.7)), (x**2, (b <= 300) & (p >= 0.2)), (-x, True))]
    model.signal = model.s0 * sum((1 + n / 10) * term for n, term in enumerate(terms))
    gradients, values = shells((300, 1000), directions=1, references=1), np.array([0.15, 0.5, 0.85])
    true = np.vectorize(sympy.lambdify((p, b), model.signal / model.s0, ["mpmath"]), [float])
    above, at, below = (true(values[:, None] + h, gradients.bvals) for h in (1e-6, 0, -1e-6))
    parameters = np.column_stack([np.ones(3), values])
    out = computed(device, model_code.code_of(model), gradients, parameters, np.zeros((3, 0, 3, 3)))
    np.testing.assert_allclose(out[..., :3], np.repeat(at[..., None], 3, axis=2), rtol=1e-4)
    np.testing.assert_allclose(out[..., 3], (above - below) / 2e-6, rtol=2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_every_signal_matches_brute_force_across_its_bounds(device, name):
    code, truth = MODELS[name][0](), MODELS[name][1]
    gradients = shells((5, 300, 1000, 3000, 10_000), directions=6, references=1)
    parameters, turned = anywhere(code, 150, [0, 0.003, 0.03, 0.15, 0.5, 0.9, 1])
    expected = truth(gradients, parameters, turned)
    if name == "gamma":  # the quadrature needs a shape of at least 0.04; the rest is held to the closed form
        wide = parameters[:, 5] > 5 * parameters[:, 4]
        (s0, *fractions, d, spread), axes = parameters[wide].T[:, :, None], turned[wide, :, 0].transpose(1, 0, 2)
        squares = [1, *((axes @ gradients.bvecs.T) ** 2)]
        decays = [(1 + gradients.bvals * square * spread**2 / d) ** -((d / spread) ** 2) for square in squares]
        expected[wide] = s0 * sum(f * x for f, x in zip([1 - sum(fractions), *fractions], decays, strict=True))
    error = np.abs(computed(device, code, gradients, parameters, turned)[..., :2] - expected[..., None]).max()
    assert error < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_every_jacobian_matches_finite_differences_of_brute_force(device, name):
    code, truth, gradients = MODELS[name][0](), MODELS[name][1], shells((1000, 2000), directions=5)
    parameters, turned = anywhere(code, 16, [0.02, 0.05, 0.1, 0.2, 0.3] + [0, 1] * (truth is not true_sticks))
    sizes = [item.size for item in code.layout.parameters]
    steps = [(shift, 0, (0, 0)) for shift in np.diag(sizes)]
    for axis in range(turned.shape[1]):
        steps += [(np.zeros(len(sizes)), axis, plane) for plane in [(0, 1), (0, 2), (1, 2)][: 2 + code.layout.twists]]
    slopes = np.moveaxis(computed(device, code, gradients, parameters, turned)[..., 2:], 2, 0)
    for slope, (shift, axis, (one, other)) in zip(slopes, steps, strict=True):
        turn = np.zeros_like(turned)
        if one != other:
            turn[:, axis, one], turn[:, axis, other] = turned[:, axis, other], -turned[:, axis, one]
        above, below = (truth(gradients, parameters + h * shift, turned + h * turn) for h in (1e-5, -1e-5))
        expected = (above - below) / (2e-5 * (shift.max() or 1))
        assert np.abs(slope - expected).max() < 1e-3 * np.abs(expected).max()


def test_signals_match_the_noddi_toolbox(device, data, two_shells):
    reference = np.load(data("dmri/reference/toolbox_forward.npz"))
    ndi, kappa, fiso = reference["ndi_kappa_fiso_mu"][:, :3].T
    axes = reference["ndi_kappa_fiso_mu"][:, 3:]
    out = watson(device, 16, two_shells.gradients, ndi, kappa, fiso, axes)
    assert np.abs(out - reference["signal"]).max() < 1e-4


@pytest.mark.parametrize(("highest_b", "order"), catalogue.ORDERS.items())
def test_signals_match_a_sphere_integral_across_the_bounds(device, highest_b, order):
    gradients = shells((5, 300, 1000, highest_b / 2, highest_b), directions=12, references=1)
    kappa, ndi, fiso = (
        grid.ravel() for grid in np.meshgrid([0, 0.01, 0.11, 0.41, 2, 8, 30, 64], [0, 0.5, 1], [0, 0.3, 1])
    )
    axes = np.where(kappa[:, None] == 64, gradients.bvecs[-1], unit_vectors(len(kappa)))  # the series' worst angle
    out = watson(device, order, gradients, ndi, kappa, fiso, axes)
    assert np.abs(out - noddi_signals(gradients, ndi, kappa, fiso, axes)).max() < 2e-5


@given(st.floats(-87, 88, width=32))
def test_the_cpu_exponential_is_as_good_as_float32_allows(x):
    assert exp_and_log(np.float32(x))[0] == pytest.approx(np.exp(x), rel=1.2e-7 * (2 + abs(x)), abs=0)


def test_the_cpu_exponential_ends_as_the_gpus_does():
    ends = [exp_and_log(np.float32(x))[0] for x in (-np.inf, -200, 90, np.inf, np.nan)]
    np.testing.assert_array_equal(ends, [0, 0, np.inf, np.inf, np.nan])


@given(st.floats(-69, 0))
def test_the_cpu_logarithm_is_as_good_as_float32_allows(x):
    assert exp_and_log(np.float32(np.exp(x)))[1] == pytest.approx(x, rel=2e-7, abs=1e-7)


def kernel_source(name):
    if name == "tensor":
        return with_defines(compute.read_source(tensor.SOURCE), tensor.DEFINES)
    if name in ("gaussian", "rician"):
        defines = {"LANES": 4, "BLOCK": mcmc.BLOCK, "RICIAN": name == "rician"}
        return with_defines(problem.cuda_source(sticks_code(), "mcmc"), defines)
    if name == "rounds":
        return with_defines(problem.cuda_source(catalogue.noddi_code(16), "rician"), {"LANES": 4})
    code = sticks_code() if name == "sticks" else catalogue.noddi_code(name)
    return with_defines(problem.cuda_source(code, "levenberg"), {"LANES": 4})


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", ["tensor", 16, 32, "sticks", "gaussian", "rician", "rounds"])
def test_kernels_compile_and_stay_in_registers(name, architecture):
    log = compile_for(kernel_source(name), architecture).log
    assert "registers" in log
    assert not re.search(r"\b[1-9]\d* bytes (stack frame|spill)", log), log


@pytest.mark.parametrize("name", ["tensor", 16, None, "gaussian", "rician", "rounds"])
def test_kernels_have_no_double_arithmetic(name):
    ptx = compile_for(kernel_source(name), "sm_75").ptx
    assert ".f32" in ptx and ".f64" not in ptx


def test_a_second_process_neither_derives_nor_compiles():
    problem.cpu_kernels(catalogue.noddi_code(16), "levenberg")
    if not os.access(code_cache.folder(), os.W_OK):
        pytest.skip("needs a cache folder that can be written")
    script = """
import sys
import napari_medgpu.dmri
assert not {"sympy", "numba"} & set(sys.modules)
from napari_medgpu.dmri import catalogue
from napari_medgpu.dmri.solvers import problem
assert problem.cpu_kernels(catalogue.noddi_code(16), "levenberg").descend.stats.cache_hits
assert "sympy" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_a_fit_gives_the_same_numbers_when_it_compiles_as_from_the_cache(tmp_path):
    """The protocol hardly determines this model, which magnifies any difference in rounding."""
    script = """
import hashlib
import napari_medgpu as mg
from napari_medgpu.core import phantom
result = mg.dmri.fit(phantom.diffusion_scan(), "noddi-bingham", preset="ex-vivo", force=True, device="cpu")
print(hashlib.sha256(result["ndi"].data.tobytes() + result["direction"].data.tobytes()).hexdigest())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_CACHE_DIR": str(tmp_path)}

    def digest():
        return subprocess.run([sys.executable, "-c", script], check=True, env=environment, capture_output=True).stdout

    compiled = digest()
    if not any(tmp_path.rglob("*descend*")):
        pytest.skip("needs a cache folder that can be written")
    assert digest() == compiled


def test_the_cache_is_keyed_on_constants_and_mends_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path)

    def code(parallel):
        return model_code.code_for.__wrapped__("noddi_model", order=2, parallel=parallel, isotropic=3, highest_kappa=64)

    first = code(1.7)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert code(1.7).arrays == first.arrays and path.read_bytes() == whole
    assert code(0.6).arrays != first.arrays


def test_kernels_run_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path / "file" / "cache")
    module = code_cache.import_text(
        "from napari_medgpu.compute.jit import kernel\n@kernel('int64(int64)')\ndef twice(x): return 2 * x"
    )
    assert module.twice(21) == 42


@pytest.mark.skipif(os.name != "posix", reason="Windows has no file modes")
def test_code_is_not_taken_from_a_cache_that_others_could_write(tmp_path, monkeypatch):
    folder = tmp_path / "napari-medgpu" / "dmri"
    monkeypatch.setattr(code_cache, "folder", lambda: folder)
    assert code_cache.keep(folder / "left.json", "{}") and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert code_cache.is_private() and not list(folder.iterdir()) and folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not code_cache.keep(folder / "new.json", "{}") and not list(folder.iterdir())
