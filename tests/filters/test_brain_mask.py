"""The automatic mask, on a phantom and on real scans."""

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.filters.brain_mask import brain_mask


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.mark.parametrize("air", ["noise", 0, np.nan])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[20:21], np.s_[20], np.s_[:, :, 24:25]])
def test_the_brain_is_found_with_its_dark_middle_and_without_the_scalp(air, part):
    radius = np.sqrt(sum(axis**2 for axis in np.ogrid[-20:20, -24:24, -24:24]))
    image = np.random.default_rng(0).rayleigh(20, radius.shape)
    if air != "noise":
        image[radius > 15] = air
    image += 800 * ((radius > 3) & (radius <= 15)) + 700 * ((radius > 18) & (radius < 19.5))
    image[20, 24, 30] = 1e9
    found = brain_mask(image[part], [3.0] * image[part].ndim)
    assert dice(found, radius[part] <= 15) > 0.99 and found[radius[part] <= 3].all()


def test_a_blank_image_has_an_empty_mask_and_a_uniform_one_a_full_mask():
    assert not brain_mask(np.zeros((4, 5, 6)), [2, 2, 2]).any()
    assert brain_mask(np.ones((4, 50, 6)), [2, 2, 2]).all()


@pytest.mark.parametrize(
    ("scan", "mask", "least"),
    [
        ("fmri/task_av/bold", "fmri/task_av/mask", 0.8),  # that mask reaches beyond the brain
        ("fmri/task_haxby/run01_bold_1slice", "fmri/task_haxby/mask_1slice", 0.9),
        ("fmri/rest/abide_pitt0050048_slice", "fmri/rest/abide_pitt0050048_mask", 0.88),
        ("dmri/wholebrain/2axis", "dmri/wholebrain/2axis_mask", 0.88),
    ],
)
def test_it_agrees_with_the_masks_of_real_scans(data, scan, mask, least):
    volume = mg.load(data(f"{scan}.nii.gz"))
    assert dice(brain_mask(volume.data[0], volume.spacing_mm), mg.load(data(f"{mask}.nii.gz")).data > 0) > least
