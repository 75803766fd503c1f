"""PSNR against a known truth, with nothing told about the noise. benchmarks/denoising_quality.py has more cases."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import napari_medgpu as mg

quality = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "denoising_quality.py")))


def clean_image(data, name):
    file, box = quality.IMAGES[name]
    image = mg.load(data(file)).data
    return (image / image.max())[box]


@pytest.mark.parametrize(
    ("name", "sigma", "options", "least"),
    [
        ("Heart", 0.1, {"refine": False}, 35.1),
        ("Heart", 0.1, {"fourth_axis": "cyclic", "refine": False}, 35.3),
        ("Heart", 0.1, {}, 36.4),
        ("Ultrasound", 0.08, {}, 33.0),
    ],
)
def test_white_noise(real_device, data, name, sigma, options, least):
    clean = clean_image(data, name)
    filtered = mg.denoise.adaptive(quality.with_noise(clean, "white", sigma), device=real_device, **options)
    assert quality.psnr(filtered, clean) >= least


@pytest.mark.parametrize("kind", ["correlated", "Poisson"])
def test_beats_total_variation_that_is_tuned_against_the_truth(real_device, data, kind):
    pytest.importorskip("skimage")
    clean = clean_image(data, "Heart")[:8, 10:30]
    noisy = quality.with_noise(clean, kind)
    filtered = mg.denoise.adaptive(noisy, device=real_device)
    assert quality.psnr(filtered, clean) > quality.tuned_total_variation(noisy, clean)


@pytest.mark.parametrize("name", ["20 directions, b = 2000", "103 volumes, one slice"])
def test_beats_mp_pca_and_biases_fa_no_more(real_device, data, name):
    pytest.importorskip("dipy")
    file, box = quality.SCANS[name]
    (ours, our_bias), (theirs, their_bias) = quality.diffusion_scores(data(file), box, 0.04, real_device)
    assert ours > theirs + 0.5
    assert abs(our_bias) <= abs(their_bias)
