"""Array code in pieces, and the weights of the bands."""

import numpy as np
import pytest
from scipy.optimize import nnls

import napari_medgpu as mg
from napari_medgpu.denoise import pointwise, scales, steps_cpu


@pytest.mark.parametrize(
    "options",
    [
        {"noise": "rician", "varying": True, "per_frame": True},
        {"noise": "rician", "varying": True, "fourth_axis": "channels"},
        {"noise": "poisson", "fourth_axis": "time"},
    ],
)
def test_pieces_give_what_the_whole_does(monkeypatch, options):
    random = np.random.default_rng(0)
    image = np.abs(random.normal(3, 1, (9, 12, 20, 22)) + 10 * (np.arange(22) > 10)).astype(np.float32)
    image[-1, -1, 5, 5] = np.nan
    mask = random.random(image.shape[1:]) > 0.01
    whole = mg.denoise.adaptive(image, mask=mask, device="cpu", **options)
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    monkeypatch.setattr(pointwise, "_VOXELS_PER_TASK", 2000)
    monkeypatch.setattr(steps_cpu, "_LEAST_VOXELS_PER_TASK", 1)
    np.testing.assert_allclose(mg.denoise.adaptive(image, mask=mask, device="cpu", **options), whole, atol=1e-4)


def test_the_nonnegative_fit_is_scipys():
    random = np.random.default_rng(0)
    for _ in range(30):
        columns = random.normal(size=(12, 4))
        target = random.normal(size=12)
        np.testing.assert_allclose(scales.nonnegative_fit(columns, target), nnls(columns, target)[0], atol=1e-12)
