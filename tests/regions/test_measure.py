"""`regions.measure` against nilearn's maskers, NumPy and known truths."""

import nibabel
import numpy as np
import pandas
import pytest
from nilearn.maskers import NiftiLabelsMasker, NiftiSpheresMasker
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.volume import Header


def table_of(*arguments, **options):
    return mg.regions.measure(*arguments, **options).tables["regions"]


def as_nibabel(volume):
    return nibabel.Nifti1Image(np.asarray(volume.data).T, volume.affine)


def blocks(rng):
    labels = np.pad(rng.integers(0, 7, (4, 4, 4)).repeat(5, 0).repeat(5, 1).repeat(5, 2), 2) * 3
    return mg.Volume(labels.astype(np.int16), np.eye(4))


@pytest.mark.parametrize("seed", range(4))
def test_it_equals_nilearns_masker_on_a_tilted_grid(seed):
    rng = np.random.default_rng(seed)
    labels = blocks(rng)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix() * [-1.7, 2.1, 2.4]
    affine[:3, 3] = 12 - affine[:3, :3] @ [7, 6, 5]
    scan = mg.Volume(rng.normal(1e4, 3, (3, 11, 13, 15)), affine)
    table = table_of(scan, labels)
    for ours, theirs in {"mean": "mean", "median": "median", "sd": "standard_deviation"}.items():
        masker = NiftiLabelsMasker(as_nibabel(labels), strategy=theirs, standardize=None, reports=False)
        np.testing.assert_allclose(table[ours].to_numpy().reshape(3, -1), masker.fit_transform(as_nibabel(scan)), 1e-9)
    assert table["volume_mm3"].tolist() == np.unique(labels.data, return_counts=True)[1][1:].tolist() * 3


def test_it_equals_nilearn_on_real_maps(data):
    maps = mg.load(data("fmri/group_emoreg/contrasts_30.nii.gz"))
    covered = maps.map_of((np.isfinite(maps.data) & (maps.data != 0)).all(axis=0).astype(np.uint8), "covered")
    atlas = data("anatomy/atlases/schaefer200.nii.gz")
    table = table_of(maps, atlas, mask=covered)
    masker = NiftiLabelsMasker(atlas, mask_img=as_nibabel(covered), standardize=None, reports=False)
    theirs = masker.fit_transform(as_nibabel(maps.with_data(np.nan_to_num(maps.data))))
    np.testing.assert_allclose(table["mean"].to_numpy().reshape(30, 200), theirs, atol=1e-5)


def test_overlapping_spheres_equal_nilearns(tmp_path):
    scan = mg.Volume(np.random.default_rng(0).normal(size=(2, 12, 12, 12)), np.diag([2.0, 2.5, 3, 1]))
    centres = [(10, 12.5, 15), (12.4, 13, 16)]
    theirs = NiftiSpheresMasker(centres, radius=5, allow_overlap=True, standardize=None).fit_transform(as_nibabel(scan))
    (tmp_path / "seeds.csv").write_text("Name;X (mm);Y (mm);Z (mm);radius\na;10;12,5;15;5\nb;12,4;13;16;5\n")
    for given in centres, "10,12.5,15; 12.4 13 16", tmp_path / "seeds.csv":
        np.testing.assert_allclose(table_of(scan, given, radius=5)["mean"], theirs.ravel())
    assert table_of(scan, {"far": (500, 0, 0)})[["name", "status"]].iloc[0].tolist() == ["far", "outside the image"]


@pytest.mark.parametrize("last", ["Total,6,8,10", "MEAN,3,4,5", "Grand total,,,"])
def test_a_row_of_totals_is_no_sphere(tmp_path, last):
    (tmp_path / "seeds.csv").write_text(f"area,x,y,z\na,2,3,4\nb,4,5,6\n{last}\n")
    with pytest.raises(mg.MedGPUError, match="line 4, which sums up"):
        table_of(mg.Volume(np.ones((12, 12, 12)), np.eye(4)), tmp_path / "seeds.csv")


@pytest.mark.parametrize("seed", range(5))
def test_values_that_are_not_finite_never_count(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(4, 3, 4, 5)).astype(np.float32)
    gaps = rng.random(values.shape) < 0.3
    values[gaps] = rng.choice([np.nan, np.inf, -np.inf], gaps.sum())
    labels = rng.integers(1, 4, values.shape[1:])
    before = values.copy()
    for row in table_of(values, labels).itertuples():
        own = values[row.frame][(labels == row.label) & ~gaps[row.frame]].astype(float)
        expected = own.mean(), np.median(own), own.std(), len(own) / (labels == row.label).sum()
        assert (row.mean, row.median, row.sd, row.coverage) == pytest.approx(expected)
    np.testing.assert_array_equal(values, before)


def test_a_region_without_a_value_is_a_row_that_says_why():
    labels = np.zeros((8, 8, 40), np.uint8)
    labels[:, :, :4] = 1
    labels[:, :, 4:8] = 2
    labels[1, 1, 9] = 3
    labels[:, :, 12:20] = 4
    labels[:, :, 30:] = 5
    values = np.full((4, 4, 8), 7.0)
    values[..., 2:4] = np.nan
    affine = np.diag([2.0, 2, 2, 1])
    affine[:3, 3] = 0.1
    result = mg.regions.measure(mg.Volume(values, affine), mg.Volume(labels, np.eye(4)))
    table = result.tables["regions"]
    assert table["status"].tolist() == ["ok", "no data", "between voxels", "ok", "outside the image"]
    np.testing.assert_array_equal(table["mean"], [7, np.nan, np.nan, 7, np.nan])
    np.testing.assert_allclose(table["coverage"], [1, 0, 0, 0.5, 0])
    assert "3 of 5 regions" in result.warnings[0]


def test_zeros_count_only_where_the_image_has_data():
    inside = np.pad(np.ones((6, 6, 6), bool), 3)
    labels = np.ones(inside.shape, int)
    values = np.random.default_rng(0).normal(1, 1, inside.shape) * inside
    for image in values, mg.Volume(np.stack([values] * 3), tr=2), np.stack([values] * 3):
        assert table_of(image, labels)["mean"].tolist()[-1] == pytest.approx(values[inside].mean())
    assert table_of(values, labels, uncovered="keep")["mean"][0] == pytest.approx(values.mean())
    assert table_of(inside.astype(float), labels)["mean"][0] == pytest.approx(1 / 8)  # a lesion's load
    values[3:6] = 0
    known = table_of(mg.Volume(values).knowing(covered=inside), labels)
    assert (known["mean"][0], known["coverage"][0]) == pytest.approx((values[inside].mean(), 1 / 8))


def test_4d_labels_hold_for_their_own_frames_unless_only_one_is_painted():
    scan = mg.Volume(np.arange(1.0, 9).reshape(2, 1, 1, 4), tr=0.5)
    table = table_of(scan, np.array([[1, 1, 0, 0], [0, 1, 1, 1]]).reshape(2, 1, 1, 4))
    assert table[["time_s", "volume_mm3", "mean"]].to_numpy().tolist() == [[0, 2, 1.5], [0.5, 3, 7]]
    assert table_of(scan, np.array([[0, 0, 0, 0], [0, 1, 1, 1]]).reshape(2, 1, 1, 4))["mean"].tolist() == [3, 7]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.full((2, 2, 2), 1.5), "whole numbers.*1.5"),
        (np.full((2, 2, 2), 1e-4), "whole numbers"),
        (np.full((2, 2, 2), -1), "whole numbers"),
        (np.full((2, 2, 2), np.inf), "whole numbers"),
        (np.zeros((2, 2, 2)), "no region"),
        (np.ones((3, 3, 3)), "no affine"),
        (np.arange(24).reshape(3, 2, 2, 2), "3 frames that differ"),
        ([(1, 2)], "three numbers"),
        ("schafer", "schaefer-200"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(labels, cause):
    with pytest.raises(mg.MedGPUError, match=cause):
        mg.regions.measure(np.ones((2, 2, 2)), labels)


def placed(kind, **entities):
    """Ones on a grid: a template's, one cropped as atlases are, or a scanner's."""
    shape, size, origin, code = {
        "template": ((19, 22, 19), 10.0, (-90, -124, -72), 4),
        "cropped": ((14, 18, 15), 10.0, (-70, -108, -50), 2),
        "cropped by ITK": ((14, 18, 15), 10.0, (-70, -108, -50), 1),
        "scanner": ((14, 20, 20), 10.3, (-101.2, -93.7, -55.1), 1),
        "other scanner": ((20, 22, 20), 9.1, (-91.2, -99.7, -75.1), 1),
        "silent": ((14, 20, 20), 10.3, (-101.2, -93.7, -55.1), 2),
        "corner": ((20, 20, 20), 10.3, (0, 0, 0), 2),
    }[kind]
    affine = np.diag([size, size, size, 1])
    affine[:3, 3] = origin
    return mg.Volume(np.ones(shape), affine, header=Header(code)).knowing(entities=entities)


@pytest.mark.parametrize(
    ("atlas", "image"),
    [
        (placed("cropped"), placed("scanner")),
        (placed("cropped by ITK"), placed("scanner")),
        (placed("template"), placed("silent", sub="01")),
        (placed("template"), placed("corner")),
        (placed("template"), placed("template", sub="01", space="T1w")),
        (placed("template", space="MNI152NLin6Asym"), placed("template", space="MNIInfant")),
        (placed("cropped"), placed("template", space="Talairach")),
        (placed("scanner"), placed("template")),
        (placed("scanner", sub="01"), placed("scanner", sub="02")),
        (placed("template"), mg.filters.resample(placed("scanner"), placed("template"), device="cpu")),
    ],
)
def test_an_atlas_in_another_space_is_refused(atlas, image):
    with pytest.raises(mg.MedGPUError, match="is not in the space of"):
        mg.regions.measure(image, atlas)
    assert table_of(image, atlas, check_space=False)["voxels"][0] > 0


@pytest.mark.parametrize(
    ("atlas", "image"),
    [
        (placed("template", space="MNI152NLin6Asym"), placed("cropped", sub="01", space="MNI152NLin2009cAsym")),
        (placed("cropped by ITK"), placed("template", sub="01")),
        (placed("scanner", sub="01"), placed("other scanner", sub="01", space="T1w")),
        (placed("scanner"), placed("other scanner")),
    ],
)
def test_one_space_on_two_grids_passes_in_silence(atlas, image):
    assert mg.regions.measure(image, atlas).warnings == ()


def test_an_image_that_tells_nothing_of_its_space_is_warned_of():
    assert "nothing says" in mg.regions.measure(placed("silent"), placed("cropped")).warnings[0]


@pytest.mark.parametrize("scan", ["fmri/task_av/bold.nii.gz", "anatomy/heads/oasis1000_mask.nii.gz"])
def test_a_real_scan_in_its_own_space_is_refused(data, scan):
    with pytest.raises(mg.MedGPUError, match="own space"):
        mg.regions.measure(data(scan), data("anatomy/atlases/schaefer200.nii.gz"))


def test_names_stay_text_in_the_saved_table(tmp_path):
    names = {1: "=1+1", 2: 'a\t"b"'}
    mg.save(mg.regions.measure(np.ones((1, 1, 2)), np.array([[[1, 2]]]), names=names), tmp_path)
    assert pandas.read_csv(tmp_path / "regions.tsv", sep="\t")["name"][0] == "'=1+1"
    assert mg.load(tmp_path).tables["regions"]["name"].tolist() == list(names.values())
