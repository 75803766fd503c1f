"""Each operator recovers the truth that its sample was made from."""

import nibabel
import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu import samples
from napari_medgpu.fmri.preprocessing import preprocess
from napari_medgpu.io.metadata.spaces import lies_in_mni_space


def test_the_heart_is_denoised(real_device):
    heart = samples.beating_heart()
    assert np.std(heart.noisy.data - heart.clean) == pytest.approx(heart.sigma, rel=0.01)
    error = mg.denoise.adaptive(heart.noisy, fourth_axis="cyclic", device=real_device).data - heart.clean
    moving = np.ptp(heart.clean, axis=0) > 0.2
    assert np.std(error) < heart.sigma / 5
    assert np.std(error[:, moving]) < heart.sigma / 2 < np.std(heart.clean[:, moving], axis=0).mean()


def test_the_group_test_finds_the_regions_and_nothing_else(real_device):
    study = samples.group_study()
    result = mg.fmri.group_test(study.maps, mask=study.mask, two_sided=True, n_permutations=1000, device=real_device)
    found = np.sign(result["t"].data) * (result["p_fwe"].data <= 0.05)
    strong = np.abs(study.effect) > 2.3
    assert set(np.sign(study.effect[strong])) == {-1, 1}
    assert np.mean(found[strong] == np.sign(study.effect[strong])) > 0.98
    assert not found[study.effect == 0].any()


@pytest.mark.parametrize(("snr", "tolerance", "degrees"), [(1e6, 0.002, 0.2), (50, 0.05, 6)])
def test_noddi_recovers_the_diffusion_scan(snr, tolerance, degrees, real_device):
    scan = samples.diffusion_scan(snr=snr)
    chosen = scan.mask.data > 0
    chosen[1:] = False
    result = mg.dmri.fit(scan.dwi, "noddi", mask=chosen, device=real_device)
    for name in ("ndi", "odi", "fiso"):
        assert np.percentile(np.abs(result[name].data - getattr(scan, name))[chosen], 80) < tolerance
    cosine = np.abs((result["direction"].data * scan.direction).sum(axis=0))[chosen & (scan.odi < 0.3)]
    assert np.percentile(cosine, 5) > np.cos(np.radians(degrees))


def test_kmeans_finds_the_three_tissues(real_device):
    brain = samples.brain()
    labels = mg.cluster.kmeans(brain.t1, 3, mask=brain.mask, device=real_device)["labels"].data
    for tissue in (1, 2, 3):
        found, true = labels == tissue, brain.tissue == tissue
        assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.9


def test_preprocessing_finds_the_motion_and_uncovers_the_activity(real_device):
    run = samples.task_run()
    result = preprocess(run.bold, device=real_device)
    error = np.abs(result.tables["motion"].to_numpy()[:, :6] - run.motion)
    assert np.ptp(run.motion[:, 1]) > 1 and error[:, :3].max() < 0.05 and np.degrees(error[:, 3:]).max() < 0.08
    assert np.mean(result["mask"].data == run.mask.data) > 0.97
    times = result["bold"].start_time + run.bold.tr * np.arange(run.bold.n_frames) - 5  # the response lags by 5 s
    for condition, other in (("faces", "houses"), ("houses", "faces")):
        blocks = run.events[run.events.trial_type == condition]
        on = sum((times >= onset) & (times < onset + length) for onset, length in blocks.to_numpy()[:, :2])
        region = (run.activity[condition] > 0.025) & (run.activity[other] == 0)
        assert np.corrcoef(on, result["bold"].data[:, region].mean(axis=1))[0, 1] > 0.85


def test_the_brains_lie_on_nilearns_template_and_say_so():
    from nilearn import datasets, image

    template = datasets.load_mni152_template(resolution=1)
    white = datasets.load_mni152_wm_template(resolution=1)
    study = samples.group_study()
    scan = samples.diffusion_scan()
    run = samples.task_run()
    pairs = [(study.anatomy, template, 0.9999), (samples.brain(noise=0).t1, template, 0.97), (run.mask, template, 0.9)]
    pairs += [(study.mask, template, 0.9), (scan.dwi.map_of(scan.ndi - 0.35 * (scan.ndi > 0), "ndi"), white, 0.9)]
    for volume, truth, least in pairs:
        ours = nibabel.Nifti1Image(volume.data.T.astype(np.float32), volume.affine)
        theirs = image.resample_to_img(truth, ours, interpolation="nearest").get_fdata()
        assert np.corrcoef(theirs.ravel(), ours.get_fdata().ravel())[0, 1] > least
        assert lies_in_mni_space(volume)


def test_the_fibres_are_mirror_images_that_cross_the_midline_in_the_corpus_callosum():
    scan = samples.diffusion_scan()
    mirrored = scan.direction[..., ::-1] * np.reshape((-1, 1, 1), (3, 1, 1, 1))
    assert np.percentile(np.abs((scan.direction * mirrored).sum(axis=0))[scan.ndi > 0.5], 5) > 0.99
    midline = np.s_[..., scan.ndi.shape[-1] // 2]
    assert np.median(np.abs(scan.direction[0][midline][scan.ndi[midline] > 0.6])) > 0.98


@pytest.mark.parametrize(
    ("make", "scan"),
    [
        (samples.beating_heart, "noisy"),
        (samples.group_study, "maps"),
        (samples.diffusion_scan, "dwi"),
        (samples.brain, "t1"),
        (samples.task_run, "bold"),
    ],
)
def test_the_seed_decides_the_noise(make, scan):
    first, again, other = (getattr(make(seed=seed), scan).data for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
