"""What a group test makes of whose its maps are, where they have data, and the space that they lie in."""

import nibabel
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.core.known import Meaning
from napari_medgpu.filters.zeros import coverage_by_zeros
from napari_medgpu.io import as_stack

AFFINE = np.diag([6.0, 6.0, 6.0, 1.0])
QUICK = {"n_permutations": 100, "device": "cpu"}


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 2, 3, 4))


def head(shift=(0, 0, 0)):
    offsets = np.indices((24, 30, 26)).T - np.array([12, 15, 13]) - shift
    return (((offsets / [9, 12, 10]) ** 2).sum(axis=-1) < 1).T


@given(
    counts=st.lists(st.integers(1, 4), min_size=3, max_size=6),
    spelling=st.sampled_from(
        ["sub-{}_run-{}_effect", "Subject{:02}_run{}", "cope_subj_{}_{}", "P{}_run{}", "sub-P{}Run{}Dwi_fa"]
    ),
)
def test_a_subjects_runs_are_averaged(real_device, counts, spelling):
    subjects = np.repeat(range(len(counts)), counts)
    values = noise(len(subjects))
    maps = [mg.Volume(each, name=spelling.format(subjects[n], n)) for n, each in enumerate(values)]
    result = mg.fmri.group_test(maps, device=real_device)
    means = [values[subjects == subject].mean(axis=0) for subject in range(len(counts))]
    np.testing.assert_allclose(result["t"].data, stats.ttest_1samp(means, 0).statistic, rtol=1e-5)
    assert (result.summary["subjects"], result.summary["shuffles"]) == (len(counts), 2 ** len(counts))


def test_runs_are_known_by_their_files_whatever_these_are_called(tmp_path):
    values = noise(8)
    for n, each in enumerate(values):
        run = mg.Volume(each, AFFINE).knowing(entities={"sub": str(n // 2), "run": str(n)})
        mg.save(run.after("analysed", "fmri.subject_test"), tmp_path / f"{n}.nii")
    files = sorted(tmp_path.iterdir())
    assert mg.fmri.group_test(files, **QUICK).summary["df"] == 3
    assert mg.fmri.group_test(files, subjects="independent", **QUICK).summary["df"] == 7


def test_a_long_table_gives_the_tests_of_the_subjects_means_and_changes(real_device):
    values = noise(24)
    table = {"subject": np.arange(24) // 2, "time": ["pre", "post"] * 12, "group": ["pat"] * 10 + ["con"] * 14}
    contrasts = {"group": "pat - con", "both": "(pat:post - pat:pre) - (con:post - con:pre)"}
    result = mg.fmri.group_test(values, table, contrasts, formula="group * time", device=real_device)
    for name, each in {"group": values[1::2] + values[::2], "both": values[1::2] - values[::2]}.items():
        peer = stats.ttest_ind(each[:5], each[5:], equal_var=False)
        np.testing.assert_allclose(result[f"{name}/t"].data, peer.statistic, rtol=1e-5)
        assert result.summary[f"{name}/df"] == 10
    paired = mg.fmri.group_test(values, table, "post - pre", formula="time", device=real_device)
    changes = mg.fmri.group_test(values[1::2] - values[::2], device=real_device)
    for name in ("t", "effect", "p_fwe"):
        np.testing.assert_allclose(paired[name].data, changes[name].data, rtol=1e-5)


@pytest.mark.parametrize("name", ["study{}/sub-{}_con.nii", "group{}_sub{:02}.nii"])
def test_labels_that_two_studies_share_are_not_compared_as_pairs(tmp_path, name):
    values, groups = noise(12), np.arange(12) // 6
    files = [tmp_path / name.format(*divmod(n, 6)) for n in range(12)]
    for file, each in zip(files, values, strict=True):
        mg.save(each, file)
    result = mg.fmri.group_test(files, np.eye(2)[groups], [1, -1], **QUICK)
    np.testing.assert_allclose(result["t"].data, stats.ttest_ind(values[:6], values[6:]).statistic, rtol=1e-5)
    assert "--subjects independent" in result.warnings[0]


@pytest.mark.parametrize("contrast", [None, "age", [1], "1 0", pandas.Series({"age": 1})])
def test_a_table_without_a_formula_fits_a_mean(contrast):
    values, ages = 50 + noise(12), np.random.default_rng(1).uniform(20, 70, 12)
    result = mg.fmri.group_test(values, {"age": ages}, contrast, **QUICK)
    peer = stats.linregress(ages, values[:, 0, 0, 0])
    assert result["effect"].data[0, 0, 0] == pytest.approx(peer.slope, rel=1e-5)
    assert result["t"].data[0, 0, 0] == pytest.approx(peer.slope / peer.stderr, rel=1e-5)
    assert mg.fmri.group_test(values, ages, **QUICK).summary["df"] == 11  # a matrix stays as it is


def test_random_ages_explain_nothing_in_a_real_study(data):
    maps, mask = (data(f"fmri/group_emoreg/{name}.nii.gz") for name in ("contrasts_30", "brain_mask"))
    ages = np.random.default_rng(0).uniform(20, 70, 30)
    assert mg.fmri.group_test(maps, {"age": ages}, mask=mask, **QUICK).summary["significant_voxel"] == 0


@pytest.mark.parametrize("kind", ["positive", "signed", "bounded", "scaled integers"])
def test_another_tools_zeros_outside_its_mask_are_not_data(kind):
    rng, inside = np.random.default_rng(0), head()
    values = {
        "positive": rng.uniform(0.1, 0.9, (12, *inside.shape)),
        "signed": rng.normal(1, 1, (12, *inside.shape)),
        "bounded": rng.normal(0.1, 0.1, (12, *inside.shape)).clip(0),
        "scaled integers": rng.integers(100, 900, (12, *inside.shape)),
    }[kind] * inside
    values[6:, :8] = 0
    result = mg.fmri.group_test(mg.Volume(values, AFFINE), np.eye(2).repeat(6, axis=0), [1, -1], **QUICK)
    assert result.summary["significant_voxel"] == 0
    assert not result.mask.data[:8].any()
    if kind == "bounded":  # a zero that touches the outside may be taken for a part of it
        assert result.mask.data[8:][inside[8:]].mean() > 0.9
    else:
        assert result.summary["voxels_not_covered"] == inside[:8].sum()
        assert result.summary["voxels"] == inside[8:].sum()
    old = {"uncovered": "keep", "variance_groups": "pooled"}
    kept = mg.fmri.group_test(values, np.eye(2).repeat(6, axis=0), [1, -1], **old, **QUICK)
    assert kept.mask.data[:8].any()


def test_zeros_that_are_data_stay():
    values = 0.5 * head() * np.random.default_rng(0).uniform(0.5, 1, head().shape)
    values[9:15, 12:18, 10:16] = 0
    assert np.array_equal(coverage_by_zeros(values, "fiso"), head())
    assert np.array_equal(coverage_by_zeros(values, "dti_FA"), values != 0)
    rounded = np.random.default_rng(0).normal(size=head().shape).round(2) * head()
    assert coverage_by_zeros(rounded)[head()].mean() > 0.998
    assert coverage_by_zeros(head().astype(np.float32)).all()  # a lesion


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("way", ["smooth", "smooth in a mask", "resample", "convolve", "stack", "cleared"])
def test_no_filter_turns_a_gap_into_a_difference(is_ours, way):
    rng, maps = np.random.default_rng(0), []
    for number in range(12):
        inside = head()
        inside[: 8 * (number >= 6 and way != "cleared")] = False
        values = (0.2 + 0.02 * np.arange(24)[:, None, None] + rng.normal(0, 0.005, inside.shape)) * inside
        maps.append(mg.Volume(values, AFFINE).knowing(covered=inside if is_ours else None))
        values[: 8 * (number >= 6)] = 0
    filtered = {
        "smooth": lambda: [mg.filters.smooth(each, 12, device="cpu") for each in maps],
        "smooth in a mask": lambda: [mg.filters.smooth(each, 12, mask=head(), device="cpu") for each in maps],
        "resample": lambda: [mg.filters.resample(each, 7.5, device="cpu") for each in maps],
        "convolve": lambda: [mg.filters.convolve(each, np.ones((3, 3, 3)), device="cpu") for each in maps],
        "stack": lambda: mg.filters.smooth(as_stack(maps, "maps"), 12, device="cpu"),
        "cleared": lambda: maps,
    }[way]()
    result = mg.fmri.group_test(filtered, np.eye(2).repeat(6, axis=0), [1, -1], two_sided=True, **QUICK)
    assert result["p_fwe"].data.min() > 0.02
    assert result.summary["voxels"] > 1000


def test_a_map_that_says_where_it_has_data_is_believed():
    values, covered = np.abs(noise(6)), np.ones((2, 3, 4), bool)
    values[:3, 0] = 0
    covered[1, 0, 0] = False
    maps = [mg.Volume(each, name=f"con_{n}").knowing(covered=covered | (n > 0)) for n, each in enumerate(values)]
    result = mg.fmri.group_test(maps, **QUICK)
    assert np.array_equal(result.mask.data, covered)
    assert "con_0 lacks the most, 1" in result.warnings[0]


def test_an_empty_map_is_named():
    maps = [mg.Volume(each * (n != 2), name=f"con_{n}") for n, each in enumerate(noise(5))]
    with pytest.raises(mg.MedGPUError, match="No voxel has data in every map: con_2"):
        mg.fmri.group_test(maps)


def test_maps_of_different_quantities_are_refused():
    meanings = [Meaning("scalar", unit="%"), Meaning("scalar", unit="%"), Meaning("scalar")]
    maps = [mg.Volume(each).knowing(meaning=meaning) for each, meaning in zip(noise(3), meanings, strict=True)]
    with pytest.raises(mg.MedGPUError, match="not of one quantity"):
        mg.fmri.group_test(maps)


def heads(folder, name, shifts, moves=(0,) * 6, code=2):
    rng = np.random.default_rng(0)
    for number, (shift, move) in enumerate(zip(shifts, moves, strict=True)):
        affine = AFFINE + np.outer([move, 0, 0, 0], [0, 0, 0, 1])
        image = nibabel.Nifti1Image((head(shift) * rng.uniform(0.1, 0.9, head().shape)).T, affine)
        image.set_sform(affine, code)
        nibabel.save(image, folder / f"{name.format(number)}.nii")
    return sorted(folder.glob("*.nii"))


STILL = [(0, 0, 0)] * 6
SCATTERED = [(0, 0, 0), (1, 0, 0), (0, -2, 0), (0, 1, 1), (-1, 0, -1), (0, 0, 1)]


@pytest.mark.parametrize(
    ("name", "shifts", "moves"),
    [
        ("sub-{}_fa", STILL, range(6)),
        ("sub-{}_space-T1w_fa", STILL, [0] * 6),
        ("fa{}", SCATTERED, [0] * 6),
    ],
)
def test_maps_in_their_subjects_own_spaces_are_refused(tmp_path, name, shifts, moves):
    with pytest.raises(mg.MedGPUError, match=r"own spaces.*Register each subject"):
        mg.fmri.group_test(heads(tmp_path, name, shifts, moves))


def test_resampling_does_not_pass_for_registration(tmp_path):
    files = heads(tmp_path, "sub-{}_fa", STILL, range(6), code=1)
    maps = [mg.filters.resample(file, files[0], device="cpu") for file in files]
    with pytest.raises(mg.MedGPUError, match="Register each subject"):
        mg.fmri.group_test(maps)
    assert mg.fmri.group_test(maps, registered=True, **QUICK).summary["subjects"] == 6


def test_real_studies_in_a_template_s_space_pass_on_their_outlines_alone(data):
    maps = np.asarray(mg.load(data("fmri/group_emoreg/contrasts_30.nii.gz")))
    assert mg.fmri.group_test(maps, n_permutations=2, device="cpu").summary["voxels"] > 20_000
