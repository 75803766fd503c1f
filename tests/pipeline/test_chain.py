"""A chain gives what its operators give one after another."""

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu import compute, samples
from napari_medgpu.cli.batch_steps import steps_in
from napari_medgpu.core.operator import Operator
from napari_medgpu.pipeline.chain import run_chain, with_files_read
from napari_medgpu.pipeline.steps import chain_of


def run(text, scan, device, mask=None):
    return run_chain(scan, [with_files_read(step, scan, []) for step in chain_of(steps_in(text), mask)], device)


def cropped(scan):
    middle = (slice(length // 2 - 8, length // 2 + 8) for length in scan.grid_shape)
    return scan.with_data(np.ascontiguousarray(scan.data[(slice(None), *middle)]), slice_times=None)


@pytest.fixture(scope="module")
def dwi():
    return cropped(samples.diffusion_scan().dwi)


def test_directions_take_the_fit_before_them_and_a_mask_from_its_fa(dwi, real_device):
    text = "smooth --fwhm 2, fit tensor, cluster --method directions -k 3 --mask @fa --mask-above 0.25"
    result, steps = run(text, dwi, real_device)
    fit = mg.dmri.fit(mg.filters.smooth(dwi, 2, device=real_device), "tensor", device=real_device)
    expected = mg.cluster.directions(fit, 3, mask=fit["fa"].data > 0.25, device=real_device)
    assert 0 < np.count_nonzero(result["labels"].data) < result["labels"].data.size
    np.testing.assert_array_equal(result["labels"].data, expected["labels"].data)
    assert 0 < steps[1]["summary"]["median_fa"] < 1


def test_a_cohorts_mask_leaves_a_mask_from_an_earlier_step_in_place():
    text = "fit tensor, cluster --method directions -k 3 --mask @fa --mask-above 0.25, smooth @md --fwhm 2 --mask @fa"
    masks = [step.options["mask"] for step in chain_of(steps_in(text), "auto")]
    assert masks == ["auto", {"image": "@fa", "above": 0.25}, "@fa"]


def test_a_step_takes_several_maps(dwi):
    result, _ = run("fit tensor, cluster @fa @s0 -k 3", dwi, "cpu")
    fit = mg.dmri.fit(dwi, "tensor", device="cpu")
    expected = mg.cluster.kmeans([fit["fa"], fit["s0"]], 3, device="cpu")
    np.testing.assert_array_equal(result["labels"].data, expected["labels"].data)


def test_the_brain_that_a_batch_finds_follows_a_scan_to_a_new_grid():
    scan = samples.diffusion_scan().dwi
    fine, _ = run("fit tensor", scan, "cpu", mask="auto")
    coarse, _ = run("resample --target 6, fit tensor", scan, "cpu", mask="auto")
    assert coarse["fa"].shape != fine["fa"].shape and not coarse.mask.data.all()
    assert coarse.mask.data.mean() == pytest.approx(fine.mask.data.mean(), rel=0.2)


def test_a_test_takes_the_mask_and_the_motion_of_the_preprocessing_before_it(real_device):
    bold = cropped(samples.task_run().bold)
    result, _ = run("preprocess, subject --events 'rest 20, task 20' --confounds motion -n 20", bold, real_device)
    options = {"preprocess": True, "confounds": "motion", "n_permutations": 20, "device": real_device}
    expected = mg.fmri.subject_test(bold, "rest 20, task 20", **options)
    assert "motion" in result.tables and "trans_x" in result.settings["confounds"]
    np.testing.assert_allclose(result["t"].data, expected["t"].data, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fit tensor, smooth --fwhm 2", "cannot follow it unless it names one, as in .*smooth @fa"),
        ("fit tensor, smoth @fa --fwhm 2", "Each step of --run must be one of .* not 'smoth'"),
        ("fit tensor, smooth fa --fwhm 2", 'as in --run "smooth --fwhm MM".* written as @NAME'),
        ("fit tensor, smooth @fa @md --fwhm 2", "filters.smooth takes one image"),
        ("fit tensor, cluster @fa -k 2, smooth @clusters --fwhm 2", "@clusters, which is not an image.* fa"),
        ("fit tensor, smooth @ndi --fwhm 2", "the earlier steps gave only .*fa"),
        ("smooth --fwhm 2 --mask @fa", "filters.smooth is the first step"),
        ("smooth --fwhm 2, group", "Each step of --run must be one of"),
    ],
)
def test_an_output_that_no_step_gives_is_refused(dwi, text, message):
    with pytest.raises(mg.MedGPUError, match=message):
        run(text, dwi, "cpu")


def test_a_scan_stays_on_the_gpu_in_one_pool_and_comes_back_as_numpy(dwi, gpu, monkeypatch):
    from napari_medgpu.compute import cuda

    pools, inputs, new_pool, result_of = [], [], cuda.JobPool, Operator.result
    monkeypatch.setattr(cuda, "JobPool", lambda: pools.append(new_pool()) or pools[-1])
    monkeypatch.setattr(
        Operator, "result", lambda self, scan, **more: inputs.append(scan) or result_of(self, scan, **more)
    )
    result, _ = run("denoise, smooth --fwhm 2, resample --target 3", dwi, gpu)
    assert len(pools) == 1 and not pools[0].cached_bytes
    assert len(inputs) == 3 and all(compute.is_cupy(scan.data) for scan in inputs)
    expected = mg.filters.resample(
        mg.filters.smooth(mg.denoise.adaptive(dwi, device=gpu), 2, device=gpu), 3, device=gpu
    )
    assert isinstance(result["resampled"].data, np.ndarray)
    np.testing.assert_allclose(result["resampled"].data, expected.data, rtol=1e-4, atol=1e-3)
