"""Special functions, integrals and ready compartments in a model, against SciPy and brute force."""

import numpy as np
import pytest
import sympy
from dmri import microstructure_truth as brute
from dmri.test_model_code import computed
from dmri.truth import as_scan
from scipy import integrate, special

import napari_medgpu as mg
from napari_medgpu.dmri import Gradients, Model
from napari_medgpu.dmri.generation import model_code

T = sympy.Symbol("t")
FUNCTIONS = [
    *((lambda x, n=n: sympy.besselj(n, x), lambda x, n=n: special.jv(n, x), 1) for n in (0, 1, 2, 8)),
    *((lambda x, n=n: sympy.jn(n, x), lambda x, n=n: special.spherical_jn(n, x), 1) for n in (0, 1, 8)),
    *((lambda x, n=n: sympy.besseli(n, x), lambda x, n=n: special.iv(n, x), 0) for n in (0, 1, 8)),
    (lambda x: sympy.erfi(x / 8), lambda x: special.erfi(x / 8), 0),
    (
        lambda x: sympy.Integral(sympy.exp(-T * T) * sympy.cos(x * T / 4), (T, 0, x / 20)),
        np.vectorize(lambda x: integrate.quad(lambda t: np.exp(-t * t) * np.cos(x * t / 4), 0, x / 20)[0]),
        1,
    ),
]
"""SymPy's, SciPy's, and the size that errors are held against besides the function's own."""


def test_special_functions_and_their_slopes_match_scipy(device):
    model = Model()
    x = model.parameter("x", -64, 64)
    cases = [(function(x), model.b < number + 0.5) for number, (function, _, _) in enumerate(FUNCTIONS)]
    model.signal = model.s0 * sympy.Piecewise(*cases, (0, True))
    values = np.concatenate([np.arange(-30, 60, 0.375), [1e-3, -0.02]]).astype(np.float32).astype(float)
    table = Gradients(np.arange(len(FUNCTIONS)), np.zeros((len(FUNCTIONS), 3)))
    parameters = np.column_stack([np.ones(len(values)), values])
    out = computed(device, model_code.code_of(model), table, parameters, np.zeros((len(values), 0, 3, 3)))
    for number, (_, true, size) in enumerate(FUNCTIONS):
        slope = (true(values + 1e-5) - true(values - 1e-5)) / 2e-5
        for found, expected in zip(out[:, number, [0, 1, 3]].T, (true(values), true(values), slope), strict=True):
            np.testing.assert_allclose(
                found, expected, rtol=1e-4, atol=1e-5 * size + 1e-12, err_msg=f"function {number}"
            )


def predicted(model, gradients, device, **fixed):
    """(voxels, volumes) for an s0 of 1, with the parameters held at one value for each voxel."""
    count = len(next(iter(fixed.values())))
    scan = as_scan(np.tile(np.exp(-gradients.bvals / 5000), (count, 1)))
    maps = {
        name: np.asarray(values).T.reshape(-1, 1, 1, count).squeeze(0 if np.ndim(values) == 1 else ())
        for name, values in fixed.items()
    }
    options = {"search": "lm", "noise": "gaussian", "keep": "predicted", "force": True, "match_gains": False}
    result = mg.dmri.fit(scan, model, gradients=gradients, fixed=maps, device=device, **options)
    return (result["predicted"].data / result["s0"].data).reshape(-1, count).T


def test_spheres_and_cylinders_match_the_published_sums(any_device):
    model = Model("pores")
    radius = model.parameter("radius", 0.1, 20)
    share = model.parameter("share", 0, 1)
    model.signal = model.s0 * (
        share * model.sphere(radius) + (1 - share) * model.cylinder(radius, 1.7e-3, model.axis())
    )
    counts = [2, 7, 7, 7, 7]
    timing = {"big_delta": np.repeat([20, 10, 22, 120, 40], counts), "small_delta": np.repeat([8, 3, 8, 3, 40], counts)}
    table = brute.protocol([500, 3000, 10_000, 40_000], 7, 2, **{name: ms / 1000 for name, ms in timing.items()})
    radii = np.tile([0.1, 0.5, 2, 5, 9, 14, 20], 2)
    axes = brute.even_axes(14)
    found = predicted(model, table, any_device, radius=radii, share=np.repeat([1.0, 0], 7), direction=axes)
    np.testing.assert_allclose(found[:7], np.exp(brute.restricted(table, radii[:7], 3e-3)), atol=1e-4)
    squares = (axes[7:] @ table.bvecs.T) ** 2
    across = brute.restricted(table, radii[7:], 1.7e-3, is_sphere=False)
    np.testing.assert_allclose(found[7:], np.exp((1 - squares) * across - squares * table.bvals * 1.7e-3), atol=1e-4)


def test_the_limits_of_a_cylinder_are_neumans_and_free_diffusion():
    """The reference of the last test is the same series, so this holds it to formulas that are not."""
    long = brute.protocol([1000], 1, 0, big_delta=0.2, small_delta=0.2)
    squared_gradient = 1000 / (0.2**2 * (0.2 - 0.2 / 3))
    neuman = -7 / 48 * squared_gradient * 0.2 * (2e-3) ** 4 / 2e-3
    assert brute.restricted(long, 2, 2e-3, is_sphere=False).item() == pytest.approx(neuman, rel=0.01)
    short = brute.protocol([1000], 1, 0, big_delta=2e-4, small_delta=1e-4)
    assert brute.restricted(short, 20, 2e-3).item() == pytest.approx(-2, rel=0.04)


def test_the_means_of_the_built_in_models_match_sums_over_the_sphere(any_device):
    rng = np.random.default_rng(0)
    density, _ = brute.watson(np.zeros(12), brute.even_axes(12), 48)
    shapes = [1, 1, 1, 1, -0.5, -0.5, 0, 0.5]
    table = brute.protocol([150, 700, 3000, 15_000, 500, 8000, 1500, 2000], 3, 1, shapes)
    intra, d = rng.uniform((0, 1e-5), (1, 3.05e-3), (12, 2)).T
    found = predicted("smt", table, any_device, intra=intra, d=d)
    np.testing.assert_allclose(found, brute.smt(table, intra, d, density), atol=1e-5)

    f, da, de_par, share, fiso = rng.uniform((0, 1e-4, 1e-4, 0, 0), (0.7, 3e-3, 3e-3, 0.5, 0.3), (12, 5)).T
    kernel = {"f": f, "da": da, "de_par": de_par, "de_perp": share * de_par, "fiso": fiso}
    found = predicted("standard", table, any_device, p2=np.zeros(12), **kernel)
    np.testing.assert_allclose(found, brute.standard(table, *kernel.values(), density), atol=1e-5)

    table = brute.protocol([150, 700, 3000, 6000, 15_000], 3, 1, big_delta=0.02, small_delta=0.0055)
    fextra, share, radius, d_neurite, d_extra = rng.uniform((0, 0, 1, 1e-4, 1e-4), (1, 1, 12, 3e-3, 3e-3), (12, 5)).T
    cells = {"radius": radius, "d_neurite": d_neurite, "d_extra": d_extra}
    found = predicted("sandi", table, any_device, fextra=fextra, neurite_share=share, **cells)
    expected = brute.sandi(table, (1 - fextra) * share, (1 - fextra) * (1 - share), *cells.values(), density)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_sandi_matches_amicos_kernels(any_device, data):
    amico = np.load(data("tracts/reference/amico_sandi.npz"))
    table = Gradients(amico["b"], np.zeros((len(amico["b"]), 3)), big_delta=0.042, small_delta=0.0317)
    found = predicted(
        "sandi",
        table,
        any_device,
        fextra=np.repeat([0.0, 0, 1], 5),
        neurite_share=np.repeat([0.0, 1, 0], 5),
        radius=np.tile(amico["Rs"] * 1e6, 3),
        d_neurite=np.tile(amico["d_in"], 3),
        d_extra=np.tile(amico["d_isos"], 3),
    )
    np.testing.assert_allclose(found, amico["kernels"].T, atol=1e-5)


def test_delta_and_Delta_are_two_names_that_the_gradients_or_one_number_fill():
    model = Model("timed")
    time = model.per_measurement("Delta") - model.per_measurement("delta") / 3
    model.signal = model.s0 * sympy.exp(-model.b * model.parameter("area", 0, 1e-4) / time)
    table = brute.protocol([1000, 2000], 3, 1, big_delta=0.04, small_delta=0.03)
    scan = as_scan(np.exp(-table.bvals * 3e-5 / 0.03)[None])
    plain = Gradients(table.bvals, table.bvecs)
    for options in (
        {"gradients": table},
        {"gradients": plain, "big_delta": 0.04, "small_delta": "0.03"},
        {"gradients": plain, "constants": {"Delta": 0.04, "delta": [0.03] * 7}},
    ):
        assert mg.dmri.fit(scan, model, **options)["area"].data.item() == pytest.approx(3e-5, rel=1e-4)
    with pytest.raises(mg.MedGPUError, match=r"duration.*small_delta \(--small-delta\).*DiffusionGradientDuration"):
        mg.dmri.fit(scan, model, gradients=plain, big_delta=0.04)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda m, x: sympy.besselj(0.5, x * m.b), "besselj of the order 0.5"),
        (lambda m, x: sympy.jn(x, m.b), "jn of the order x"),
        (lambda m, x: sympy.Integral(sympy.exp(-T * x * m.b), (T, 0, sympy.oo)), "two finite limits"),
        (lambda m, x: sympy.Integral(sympy.exp(-T * x * m.b), T), "two finite limits"),
        (lambda m, x: m.integral(T * x, (T, 0, 1), points=0), "points must be"),
        (lambda m, x: m.degree * x, "Only a model of invariants"),
        (lambda m, x: m.axis() * x, "shell means has no axes"),
        (lambda m, x: m.solutions(x, "a", "b"), "one inequality"),
    ],
)
def test_what_cannot_be_computed_is_named(write, message):
    model = Model(data="shell means")
    with pytest.raises(mg.MedGPUError, match=message):
        model.signal = model.s0 * write(model, model.parameter("x", 0, 1))
