"""The contract of `fmri.group_test`, on every device."""

import itertools

import dask.array
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import napari_medgpu as mg


def study(subjects, shape=(3, 4, 5), seed=0, effect=2.0):
    maps = np.random.default_rng(seed).normal(size=(subjects, *shape)).astype(np.float32)
    maps[:, 1, 1, 1] += effect
    return maps


def null_of(result):
    return result.tables["null"]["voxel"].to_numpy()


@pytest.mark.parametrize("two_sided", [False, True])
def test_equals_a_t_test_of_every_possible_flip(device, two_sided):
    maps = study(6, (3, 20, 21)).astype(float)
    result = mg.fmri.group_test(maps, two_sided=two_sided, device=device)
    side = np.abs if two_sided else np.asarray
    every = [stats.ttest_1samp((maps.T * signs).T, 0).statistic for signs in itertools.product([1, -1], repeat=6)]
    maxima = np.array([side(t).max() for t in every])
    np.testing.assert_allclose(result["t"].data, every[0], rtol=1e-6)
    np.testing.assert_allclose(result["effect"].data, maps.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(np.sort(null_of(result)), np.sort(maxima), rtol=1e-9)
    np.testing.assert_array_equal(result["p_fwe"].data, (maxima >= side(every[0])[..., None]).mean(axis=-1))
    assert result.summary["exhaustive"] and result.summary["shuffles"] == 64


@given(subjects=st.integers(6, 30), count=st.integers(40, 300), two_sided=st.booleans(), seed=st.integers(0, 999))
def test_the_threshold_marks_exactly_the_significant_voxels(real_device, subjects, count, two_sided, seed):
    maps = study(subjects, seed=seed) + np.linspace(-1, 1, 5, dtype=np.float32)
    result = mg.fmri.group_test(maps, n_permutations=count, two_sided=two_sided, seed=seed, device=real_device)
    t, p = result["t"].data, result["p_fwe"].data
    t = np.abs(t) if two_sided else t
    np.testing.assert_array_equal(t >= (result.maps["t"].threshold or np.inf), p <= 0.05)
    assert p.min() >= np.float32(1 / count) and null_of(result)[0] == pytest.approx(t.max())


def test_the_family_wise_error_is_five_percent(real_device):
    studies = np.random.default_rng(0).standard_t(3, (600, 12, 2, 4, 5))
    results = (
        mg.fmri.group_test(maps, n_permutations=100, seed=n, device=real_device) for n, maps in enumerate(studies)
    )
    low, high = stats.binom.interval(0.995, 600, 0.05)
    assert low <= sum(result.summary["significant_voxel"] > 0 for result in results) <= high


def test_shuffles_depend_on_the_seed_alone(device, monkeypatch):
    maps = study(20, (4, 10, 10))
    expected = mg.fmri.group_test(maps, n_permutations=2100, seed=3, device="cpu")
    assert not np.array_equal(null_of(expected), null_of(mg.fmri.group_test(maps, n_permutations=2100, device="cpu")))
    assert len(np.unique(null_of(expected))) > 2050
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "400kB")
    result = mg.fmri.group_test(maps, n_permutations=30, seed=3, device=device)
    np.testing.assert_allclose(null_of(result), null_of(expected)[:30], rtol=1e-9)
    np.testing.assert_array_equal(result["t"].data, expected["t"].data)


def test_nan_and_constant_voxels_are_left_out_and_change_nothing_else(device):
    maps, mask = study(6), np.ones((3, 4, 5), bool)
    spoilt = maps.copy()
    spoilt[2, 0, 0, 0], spoilt[0, 0, 0, 1], spoilt[:, 0, 0, 2], spoilt[:, 0, 0, 3] = np.nan, np.inf, 0, 7.7
    result = mg.fmri.group_test(spoilt, mask=mask, device=device)
    mask[0, 0, :4] = False
    expected = mg.fmri.group_test(maps, mask=mask, device=device)
    for name in result:
        np.testing.assert_array_equal(result[name].data, expected[name].data)
    assert result["p_fwe"].data[0, 0, 0] == 1 and result["t"].data[0, 0, 0] == 0
    assert result.summary["voxels_not_covered"] == 3 and "equal in all" in result.warnings[1]


def test_huge_t_values_are_exact_and_p_is_never_zero(device):
    maps = 1e5 + study(6).astype(float)
    result = mg.fmri.group_test(maps, two_sided=True, device=device)
    np.testing.assert_allclose(result["t"].data, stats.ttest_1samp(maps, 0).statistic, rtol=1e-6)
    assert (result["p_fwe"].data == 2 / 64).all() and (result["p_uncorrected"].data == 2 / 64).all()


def test_every_form_of_input_gives_the_same(real_device, tmp_path):
    maps, affine = study(8), np.diag([2.0, 3, 4, 1])
    expected = mg.fmri.group_test(maps, device=real_device)["p_fwe"].data
    files = [tmp_path / f"{number}.nii" for number in range(8)]
    for path, values in zip(files, maps, strict=True):
        nibabel.Nifti1Image(values.T, affine).to_filename(path)
    nibabel.load(files[3]).as_reoriented([[1, -1], [0, 1], [2, 1]]).to_filename(files[3].with_name("turned.nii"))
    files[3] = files[3].with_name("turned.nii")
    for form in (files, list(maps), nibabel.Nifti1Image(maps.T, affine), dask.array.from_array(maps, 2)):
        np.testing.assert_array_equal(mg.fmri.group_test(form, device=real_device)["p_fwe"].data, expected)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_takes_cupy_arrays(gpu, where):
    import cupy

    maps = study(20, (20, 30, 30))
    result = mg.fmri.group_test(cupy.asarray(maps), mask=cupy.asarray(maps[0] > 0), device=where)
    expected = mg.fmri.group_test(maps, mask=maps[0] > 0, device="cpu")
    np.testing.assert_array_equal(result["p_fwe"].data, expected["p_fwe"].data)


@pytest.mark.parametrize(("subjects", "count", "cause"), [(4, 5000, "allows only 16"), (20, 10, "only 10")])
def test_warns_when_no_p_value_can_be_significant(subjects, count, cause):
    result = mg.fmri.group_test(study(subjects), n_permutations=count)
    assert cause in result.warnings[0] and result.maps["t"].threshold is None


@pytest.mark.parametrize(
    ("maps", "options", "message"),
    [
        (study(5)[0], {}, "is 3D, but a group test needs a 4D image"),
        (study(1), {}, "needs 2 or more"),
        ([], {}, "No maps"),
        ([np.ones((3, 4, 5)), np.ones((3, 4, 6))], {}, r"maps\[1\] is not on the grid of maps\[0\]"),
        (np.ones((5, 3, 4, 5)), {}, "NaN or constant"),
        (study(5), {"mask": np.zeros((3, 4, 5))}, "is empty"),
        (study(5), {"mask": np.ones((5, 4, 3))}, "3x4x5 voxels against 5x4x3"),
        (study(5), {"n_permutations": 0}, "n_permutations must be"),
        (study(5), {"n_permutations": 10**12}, "to 10,000,000"),
        (study(5), {"inference": ["voxel", "peak"]}, "inference must be"),
        (study(5), {"cluster_threshold": 3}, "cluster_threshold needs inference='extent'"),
        (study(5), {"connectivity": 8}, "connectivity must be"),
        (study(5), {"seed": -1}, "seed must be"),
    ],
)
def test_bad_input_is_explained(maps, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.fmri.group_test(maps, **options)


def test_finds_the_peak_that_nilearn_finds_in_a_real_study(real_device, data):
    folder = data("fmri/group_emoreg")
    result = mg.fmri.group_test(folder / "contrasts_30.nii.gz", mask=folder / "brain_mask.nii.gz", device=real_device)
    assert result["t"].data[23, 40, 21] == pytest.approx(7.2547, abs=5e-5) == result.summary["peak"]
    reference = nibabel.load(data("fmri/reference/emoreg_onesample_t.nii.gz")).get_fdata().T
    np.testing.assert_allclose(result["t"].data, reference, atol=1e-5)

    # The null distribution, against flips that are drawn and evaluated here.
    values = nibabel.load(folder / "contrasts_30.nii.gz").get_fdata().T[:, reference != 0]
    squares, maxima = (values**2).sum(axis=0), []
    for signs in np.random.default_rng(1).choice([-1.0, 1.0], (20, 100, 30)):
        mean = signs @ values / 30
        maxima.extend((mean / np.sqrt((squares - 30 * mean**2) / (29 * 30))).max(axis=1))
    assert stats.ks_2samp(null_of(result), maxima).pvalue > 0.01


def test_a_study_with_no_effect_gets_no_warning():
    assert not mg.fmri.group_test(study(12) - 5).warnings
