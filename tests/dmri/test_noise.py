"""The noise floor is allowed for once, whatever was done to the scan."""

import numpy as np
import pytest
import sympy
from dmri.truth import as_scan, flat, kappa_of, noddi_signals, shells, unit_vectors
from scipy import special, stats

import napari_medgpu as mg
from napari_medgpu.dmri.models import primitives
from napari_medgpu.dmri.solvers import levenberg

GRADIENTS = shells((1000, 2000, 3000), directions=30, references=6)
NDI, COUNT, SIGMA = 0.4, 300, 0.1
TISSUE = noddi_signals(GRADIENTS, [NDI] * COUNT, [kappa_of(0.25)] * COUNT, [0.2] * COUNT, unit_vectors(COUNT))
WATER = np.tile(2 * np.exp(-GRADIENTS.bvals * 3e-3), (60, 1))
AIR = np.zeros_like(WATER)


def scan_of(kind, *others):
    """Denoised scans keep a tenth of the noise."""
    clean = np.vstack([TISSUE, *others])
    real, imaginary = np.random.default_rng(0).normal(0, SIGMA, (2, *clean.shape))
    values = {
        "magnitude": lambda: np.hypot(clean + real, imaginary),
        "real": lambda: clean + real,
        "denoised": lambda: stats.rice.mean(clean / SIGMA, scale=SIGMA) + real / 10,
        "floor-free": lambda: np.maximum(clean + real / 10, 0),
    }[kind]()
    return mg.Volume(as_scan(values), gradients=GRADIENTS)


def ndi_of(scan, device="cpu", **options):
    result = mg.dmri.fit(scan, "noddi", mask=np.arange(scan.shape[-1])[None, None] < COUNT, device=device, **options)
    return np.median(flat(result, "ndi")[:COUNT]), result


@pytest.mark.parametrize("others", [[WATER], [AIR]], ids=["water", "air"])
@pytest.mark.parametrize("kind", ["magnitude", "real", "denoised", "floor-free"])
def test_the_values_tell_the_noise(real_device, kind, others):
    ndi, result = ndi_of(scan_of(kind, *others), real_device)
    assert ndi == pytest.approx(NDI, abs=0.035 if kind in ("magnitude", "real") else 0.01)
    if kind != "floor-free":  # air of zeros may have been suppressed, and with so little scatter either is right
        assert result.settings["noise"] == ("rician" if kind == "magnitude" else "gaussian")
    assert result.settings.get("floor_sigma", 0) == pytest.approx(SIGMA * (kind == "denoised"), abs=0.005)


@pytest.mark.parametrize("kind", ["magnitude", "denoised"])
def test_plain_least_squares_takes_the_floor_for_neurites(kind):
    assert ndi_of(scan_of(kind, WATER), noise="gaussian")[0] > 0.55


def test_tissue_alone_needs_its_history_or_sigma(any_device):
    scan = scan_of("denoised")
    recorded = scan.after("denoised", "denoise.adaptive", sigma=SIGMA, floor_removed=False)
    assert ndi_of(recorded, any_device)[0] == pytest.approx(NDI, abs=0.01)
    assert ndi_of(scan, sigma=SIGMA)[0] == pytest.approx(NDI, abs=0.01)
    assert "--sigma" in ndi_of(scan.after("denoised", "another tool"))[1].warnings[0]


@pytest.mark.parametrize("told_by", ["history", "values"])
def test_asking_for_rician_noise_does_not_remove_the_floor_twice(told_by):
    scan = scan_of("real")
    if told_by == "history":
        scan = scan_of("magnitude").after("denoised", "denoise.adaptive", sigma=SIGMA, floor_removed=True)
    ndi, result = ndi_of(scan, noise="rician")
    assert ndi == ndi_of(scan, noise="gaussian")[0] and "taken to be Gaussian" in result.warnings[0]
    assert "sigma" in result


def test_a_real_scan_without_its_floor_is_known_without_its_history(data):
    scan, mask = mg.load(data("dmri/b6k/dwi.nii.gz")), data("dmri/b6k/mask.nii.gz")
    denoised = mg.denoise.adaptive(scan, noise="rician", device="cpu")
    stripped = mg.Volume(denoised.data, denoised.affine, gradients=denoised.gradients)
    known, unknown = (mg.dmri.fit(x, "noddi", mask=mask, noise="rician", device="cpu") for x in (denoised, stripped))
    np.testing.assert_array_equal(unknown["ndi"].data, known["ndi"].data)


def test_tissue_in_large_voxels_of_water_is_no_floor():
    mixed = 0.97 * WATER + 0.06 * noddi_signals(GRADIENTS, [0.8], [0.0], [0], unit_vectors(1))
    clean = np.vstack([TISSUE, mixed, AIR])
    real, imaginary = np.random.default_rng(0).normal(0, 0.002, (2, *clean.shape))
    ndi, result = ndi_of(mg.Volume(as_scan(np.hypot(clean + real, imaginary)), gradients=GRADIENTS))
    assert result.settings["noise"] == "rician" and ndi == pytest.approx(NDI, abs=0.002)


@pytest.mark.parametrize("where", ["gpu", "emulated"])
def test_lanes_that_share_a_voxel_give_the_cpus_rician_fit(request, monkeypatch, where):
    monkeypatch.setattr(levenberg, "lanes_for", lambda measurements: 4)
    scan = scan_of("magnitude")
    options = {"mask": np.arange(COUNT)[None, None] < 5, "fixed": {"fiso": 0.2}}
    cpu, gpu = (mg.dmri.fit(scan, "noddi", device=name, **options) for name in ("cpu", request.getfixturevalue(where)))
    for name in ("ndi", "sigma"):
        np.testing.assert_allclose(gpu[name].data, cpu[name].data, atol=2e-3)


def test_the_rational_functions_are_scipys_bessel_functions():
    x, values = sympy.Symbol("x"), np.r_[0, np.geomspace(1e-3, 1e4, 200)]
    names = [{"Select": lambda test, a, b: np.where(test > 0, a, b)}, "numpy"]
    one = sympy.S.One
    in_phase, spread = sympy.lambdify(x, primitives.rician_expectation(one, x, one), names)(values)
    ratio = special.i1e(values) / special.i0e(values)
    np.testing.assert_allclose(in_phase, ratio, atol=2e-5)
    np.testing.assert_allclose(spread, values * (1 - ratio), rtol=3e-5)
    near = values[values < 30]
    excess = sympy.lambdify(x, primitives.rician_excess(x, one), names)(near)
    np.testing.assert_allclose(excess, stats.rice.mean(near) - near, rtol=5e-4)
