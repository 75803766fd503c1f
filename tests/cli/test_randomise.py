"""`medgpu randomise`, against SciPy, statsmodels, brute force and PALM."""

import itertools
import math
from pathlib import Path

import nibabel
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import ndimage, stats
from support import dicom

import napari_medgpu as mg

SHAPE = (7, 6, 5)
GROUPS = np.repeat(np.eye(2), 4, axis=0)
AGE = np.array([23.0, 61, 45, 30, 52, 38, 27, 70])


def save(values, name):
    nibabel.Nifti1Image(values, np.diag([2.0, 2, 2, 1])).to_filename(name)


def values_in(name):
    return nibabel.load(name if "." in str(name) else f"{name}.nii.gz").get_fdata()


def write_fsl(name, matrix):
    matrix = np.atleast_2d(matrix)
    np.savetxt(
        name, matrix, "%e", header=f"/NumWaves {matrix.shape[1]}\n/NumPoints {len(matrix)}\n/Matrix", comments=""
    )


def written():
    return {path.name.removeprefix("out_").removesuffix(".nii.gz") for path in Path().glob("out_*")}


@pytest.fixture
def maps(medgpu):
    values = np.random.default_rng(0).normal(0.4, 1, (*SHAPE, 8)).astype(np.float32)
    values[2:5, 2:4, 1:4, :4] += 2.5
    save(values, "data.nii.gz")
    save(np.pad(np.ones((6, 6, 5), np.uint8), [(1, 0), (0, 0), (0, 0)]), "mask.nii")
    write_fsl("two.mat", GROUPS)
    write_fsl("two.con", [[1, -1], [-1, 1]])
    write_fsl("two.fts", [1, 0])
    write_fsl("two.grp", GROUPS @ [[1], [2]])
    write_fsl("pairs.grp", np.arange(8)[:, None] // 2 + 1)
    write_fsl("age.mat", AGE[:, None])
    write_fsl("one.con", 1)
    return values.astype(np.float64)


@pytest.fixture
def randomise(medgpu, maps):
    return lambda flags: medgpu("randomise", "-i", "data", "-o", "out", "--device", "cpu", *flags.split())


def test_two_samples_match_every_relabelling_done_by_scipy(randomise, maps):
    code, out, err = randomise("-d two.mat -t two.con -m mask -n 0 -x --uncorrp -N")
    assert (code, err) == (0, "") and "70 permutations required for exhaustive test of t-test 2" in out
    splits = [np.isin(range(8), first) for first in itertools.combinations(range(8), 4)]
    t = np.array([stats.ttest_ind(maps[1:, ..., a], maps[1:, ..., ~a], axis=3).statistic for a in splits])
    maxima = t.max(axis=(1, 2, 3))
    np.testing.assert_allclose(values_in("out_tstat1")[1:], t[0], atol=1e-4)
    np.testing.assert_allclose(values_in("out_tstat2")[1:], -t[0], atol=1e-4)
    np.testing.assert_allclose(values_in("out_vox_corrp_tstat1")[1:], (maxima < t[0, ..., None]).mean(-1), atol=1e-6)
    np.testing.assert_allclose(values_in("out_vox_p_tstat1")[1:], (t < t[0]).mean(0), atol=1e-6)
    np.testing.assert_allclose(np.sort(np.loadtxt("out_vox_corrp_tstat1.txt")), np.sort(maxima), rtol=1e-4)
    critical = float(out.split("out_vox_corrp_tstat1 is: ")[1].split()[0])
    assert critical == pytest.approx(np.sort(maxima)[math.ceil(0.95 * 70) - 1], rel=1e-4)
    assert not any(values_in(name)[0].any() for name in ("out_tstat1", "out_vox_corrp_tstat1", "out_vox_p_tstat1"))


def test_each_flag_writes_its_files_with_its_own_threshold(randomise, maps):
    flags = "-d two.mat -t two.con -f two.fts -x -T -c 1.5 -C 2 -F 3 -S 4 -R --uncorrp -N -P --glm_output -n 30 --quiet"
    assert randomise(flags) == (0, "", "")
    each = ["{}", "perm_{}.txt", "vox_p_{}", "tfce_p_{}", "tfce_{}", "clustere_{}", "clusterm_{}"]
    each += [kind + "_corrp_{}" + end for kind in ("vox", "tfce", "clustere", "clusterm") for end in ("", ".txt")]
    glm = {f"glm_{part}_tstat{n}" for part in ("pe", "cope", "varcope", "sigmasqr") for n in (1, 2)}
    assert written() == glm | {name.format(label) for name in each for label in ("tstat1", "tstat2", "fstat1")}
    t = stats.ttest_ind(maps[..., :4], maps[..., 4:], axis=3).statistic
    for name, statistic, threshold in (("e_t", t, 1.5), ("m_t", t, 2), ("e_f", t**2, 3), ("m_f", t**2, 4)):
        labels = ndimage.label(statistic > threshold, np.ones((3, 3, 3)))[0]
        scores = np.bincount(labels.ravel(), statistic.ravel() if name[0] == "m" else None)[labels] * (labels > 0)
        np.testing.assert_allclose(values_in(f"out_cluster{name}stat1"), scores, rtol=1e-4)


@pytest.mark.parametrize(
    ("flags", "height", "extent", "rank"),
    [("-T", 2, 0.5, 1), ("--T2", 2, 1, 3), ("-T --tfce_H=1.50 --tfce_E 0.7 --tfce_C=26.00", 1.5, 0.7, 3)],
)
def test_tfce_is_the_sum_over_steps_inside_the_outer_layer(randomise, maps, flags, height, extent, rank):
    assert randomise(f"-1 -R -n 20 --tfce_D=0.25 {flags}")[0] == 0
    t = np.pad(stats.ttest_1samp(maps, 0, axis=3).statistic[1:-1, 1:-1, 1:-1], 1)
    expected = np.zeros(SHAPE)
    for level in np.arange(0.25, t.max(), 0.25):
        labels = ndimage.label(t > level, ndimage.generate_binary_structure(3, rank))[0]
        expected += np.bincount(labels.ravel())[labels] ** extent * level**height * (labels > 0)
    np.testing.assert_allclose(values_in("out_tfce_tstat1"), expected, rtol=1e-4)


def test_demeaning_is_a_fit_with_a_mean_and_glm_output_is_its_parts(randomise, maps):
    code, _, err = randomise("-d age.mat -t one.con -D -x -n 20 --glm_output")
    assert code == 0 and "removed the means" in err
    fit = sm.OLS(maps[3, 2, 1], sm.add_constant(AGE)).fit()
    expected = {"": fit.tvalues[1], "pe": fit.params[1], "cope": fit.params[1], "varcope": fit.bse[1] ** 2}
    for part, value in (expected | {"sigmasqr": fit.scale}).items():
        assert values_in(f"out_glm_{part}_tstat1" if part else "out_tstat1")[3, 2, 1] == pytest.approx(value, rel=1e-4)
    assert "add -D" in randomise("-d age.mat -t one.con -x -n 20")[2]


def test_demeaning_two_groups_changes_nothing(randomise, maps):
    assert randomise("-d two.mat -t two.con -D -x --glm_output")[0] == 0
    t = stats.ttest_ind(maps[..., :4], maps[..., 4:], axis=3).statistic
    np.testing.assert_allclose(values_in("out_tstat1"), t, atol=1e-4)
    cope, varcope = values_in("out_glm_cope_tstat1"), values_in("out_glm_varcope_tstat1")
    np.testing.assert_allclose(cope / np.sqrt(varcope), t, atol=1e-4)


def test_variance_smoothing_takes_sigma_in_mm(randomise, maps):
    assert randomise("-1 -x -v 3 -n 20")[0] == 0
    smooth = [ndimage.gaussian_filter(x, 1.5, mode="constant") for x in (maps.var(axis=3, ddof=1), np.ones(SHAPE))]
    pseudo_t = maps.mean(axis=3) / np.sqrt(smooth[0] / smooth[1] / 8)
    np.testing.assert_allclose(values_in("out_tstat1"), pseudo_t, rtol=5e-3)


@pytest.mark.parametrize("flags", ["-1", "-d two.mat -t two.con"])
def test_the_written_shuffles_give_the_written_null(randomise, maps, flags):
    assert randomise(f"{flags} -x -N -P -n 25 --seed=3")[0] == 0
    shuffles = np.loadtxt("out_perm_tstat1.txt", int)
    if flags == "-1":
        t = [stats.ttest_1samp(maps * signs, 0, axis=3) for signs in shuffles]
    else:
        t = [stats.ttest_ind(maps[..., order <= 4], maps[..., order > 4], axis=3) for order in shuffles]
    np.testing.assert_allclose(np.loadtxt("out_vox_corrp_tstat1.txt"), [x.statistic.max() for x in t], rtol=1e-4)
    randomise(f"{flags} -x -P -n 25 --seed 4")
    assert (np.loadtxt("out_perm_tstat1.txt", int) != shuffles).any()


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("-1", "256 sign-flips"),
        ("-1 -d two.mat -t two.con", "256 sign-flips"),
        ("-d ones.mat -t one.con", "256 sign-flips"),
        ("-d two.mat -t first.con", "70 permutations"),
        ("-d age.mat -t one.con -D", "40320 permutations"),
        ("-d age.mat -t one.con -D -e pairs.grp", "16 permutations"),
        ("-d two.mat -t two.con -e pairs.grp --permuteBlocks", "6 permutations"),
        ("-1 -e pairs.grp --permuteBlocks", "16 sign-flips"),
    ],
)
def test_counting_writes_nothing(randomise, flags, count):
    write_fsl("ones.mat", np.ones((8, 1)))
    write_fsl("first.con", [1, 0])
    code, out, _ = randomise(f"{flags} -q")
    assert code == 0 and out.startswith(f"{count} required for exhaustive test of t-test 1") and not written()


def test_without_inference_only_the_statistic_is_written(randomise, monkeypatch):
    monkeypatch.setenv("FSLOUTPUTTYPE", "NIFTI_PAIR")
    code, _, err = randomise("-d two.mat -t two.con -f two.fts --fonly -c 3")
    assert code == 0 and written() == {"fstat1.hdr", "fstat1.img"}
    assert err.count("\n") == 2 and "-c has no effect with --fonly" in err and "Only the statistic" in err


def test_norcmask_keeps_constant_voxels_in_the_estimates(randomise, maps):
    maps[0, 0, 0], maps[0, 0, 1, 0] = 5, np.nan
    save(maps, "data.nii.gz")
    for flag, mean in (("", 0), ("--norcmask", 5)):
        assert randomise(f"-1 -x -n 20 --glm_output {flag}")[0] == 0
        assert values_in("out_glm_cope_tstat1")[0, 0, :2].tolist() == [mean, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            (f"-1 {flag}", f"{flag.split('=')[0].split()[0]} is not supported")
            for flag in ("--twopass", "--vxl=2", "-U 1", "-Q")
        ),
        ("-1 --tfce", "--tfce is no flag"),
        ("-x", "Give a design"),
        ("-1 -D", "Leave -D out"),
        ("-1 --fonly", "-f"),
        ("-1 --permuteBlocks", "-e"),
        ("-1 -n -5", "-n must be"),
        ("-1 -c nan", "-c must be"),
        ("-1 -T --tfce_C=8", "6, 18 or 26"),
        ("-1 -m gone", "no image gone"),
        ("-1 -i mask", "needs a 4D image"),
        ("-1 -x -o data.nii.gz/out", "is a file"),
        ("-1 -x -n 20 -i in_tstat1 -o in", "is an input"),
        ("-d two.mat -t one.con", "1 weights, but the design has 2 columns"),
        ("-d two.con -t two.con", "2 rows, but there are 8 maps"),
        ("-d two.mat -t two.con -e two.grp -x", "variance groups"),
    ],
)
def test_a_fault_is_one_line_and_changes_no_file(randomise, maps, flags, message):
    save(maps, "in_tstat1.nii.gz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, _, err = randomise(flags)
    assert code == 2 and err.startswith("error: ") and err.count("\n") == 1 and message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_names_that_are_ambiguous_or_cannot_be_written_are_refused(randomise, maps, monkeypatch):
    save(np.tile(maps, 4), "data.nii")
    assert "data.nii.gz or data.nii" in randomise("-1")[2]
    assert "-n 0 asks for every shuffle" in randomise("-1 -x -n 0 -i data.nii")[2]
    monkeypatch.setenv("FSLOUTPUTTYPE", "ANALYZE")
    assert "FSLOUTPUTTYPE is ANALYZE" in randomise("-1")[2]


def test_feats_own_files_run_but_its_variance_groups_are_refused(randomise, data):
    folder = data("fmri/designs/fsl/fsl_group_btw")
    values = np.random.default_rng(1).normal(size=(*SHAPE, 14))
    save(values, "data.nii.gz")
    for name in ("mat", "con", "grp"):
        Path(f"feat.{name}").write_bytes((folder / f"design.{name}").read_bytes())
    code, _, err = randomise("-d feat.mat -t feat.con -e feat.grp -x")
    assert code == 2 and "variance groups" in err
    assert f"{math.comb(14, 5)} permutations" in randomise("-d feat.mat -t feat.con -x")[1]
    t = stats.ttest_ind(values[..., :9], values[..., 9:], axis=3).statistic
    np.testing.assert_allclose(values_in("out_tstat1"), t, atol=1e-4)


@pytest.mark.parametrize(("name", "n"), [("two10", 10), ("fl6", 6), ("one7", 7)])
def test_one_minus_p_matches_palm(medgpu, data, name, n):
    image, folder = nibabel.load(data("fmri/group_emoreg/contrasts_30.nii.gz")), data("fmri/designs/palm")
    image.slicer[..., :n].to_filename("data.nii")
    reference = data("fmri/reference/palm")
    model = ["-d", folder / f"{name}_design.csv", "-t", folder / f"{name}_contrast.csv"]
    kinds = ["vox"]
    if name == "one7":
        model, kinds = ["-1", "-c", stats.t.isf(stats.norm.sf(3.1), n - 1)], ["vox", "clustere"]
    mask = data("fmri/group_emoreg/brain_mask.nii.gz")
    assert medgpu("randomise", "-i", "data", "-o", "out", "-m", mask, *model, "-x", "-n", 0, "--device", "cpu")[0] == 0
    tested = values_in(reference / f"{name}_vox_tstat.nii.gz") != 0
    for kind in kinds:
        p = values_in(reference / f"{name}_{kind}_tstat_fwep.nii.gz")
        np.testing.assert_allclose(values_in(f"out_{kind}_corrp_tstat1")[tested], 1 - p[tested], atol=1e-6)


def test_a_dicom_folder_is_an_image(medgpu):
    values = np.random.default_rng(0).integers(10, 900, (6, 3, 4, 4)).astype(np.int16)
    Path("scans").mkdir()
    for number, volume in enumerate(values, 1):
        dicom.save(dicom.mosaic(volume, number=number), Path("scans") / str(number))
    assert medgpu("randomise", "-i", "scans", "-o", "out", "-1")[0] == 0
    expected = stats.ttest_1samp(values.astype(float), 0).statistic
    np.testing.assert_allclose(np.sort(values_in("out_tstat1"), None), np.sort(expected, None), rtol=1e-5)


def test_one_minus_p_is_not_taken_for_p(medgpu):
    maps = np.random.default_rng(0).normal(size=(8, 4, 5, 6)).astype(np.float32)
    mg.save(mg.Volume(maps, np.eye(4)), "all.nii")
    assert medgpu("randomise -i all -o out -1 -x").code == 0
    written = mg.load("out_vox_corrp_tstat1.nii.gz")
    wider = mg.filters.resample(written, mg.Volume(np.zeros((9, 9, 9)), np.eye(4)), device="cpu")
    assert (wider.data >= 0.95).sum() == (written.data >= 0.95).sum()
