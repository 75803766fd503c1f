"""`medgpu preprocess`."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest
from scipy import ndimage

SHIFTS = np.array([0, 0.5, 0.5, 0, -1, -1])  # voxels along i, which runs to the left


@pytest.fixture
def scan(medgpu):
    head = np.pad(np.random.default_rng(0).uniform(500, 1500, (12, 14, 6)), 4)
    head = ndimage.gaussian_filter(head, 1)
    values = np.stack([ndimage.shift(head, (shift, 0, 0)) for shift in SHIFTS], axis=-1).astype(np.int16)
    nibabel.Nifti1Image(values, np.diag([-3, 3, 4, 1])).to_filename("bold.nii.gz")
    Path("bold.json").write_text(json.dumps({"RepetitionTime": 2, "SliceTiming": [n / 4 for n in range(7)] * 2}))
    return values


def test_it_writes_the_run_its_timing_a_mask_and_the_motion(medgpu, scan):
    code, out, err = medgpu("preprocess", "bold.nii.gz", "-o", "out", "--reference", 0, "--device", "cpu")
    assert (code, err) == (0, "") and "mean framewise displacement mm: 1.2" in out
    motion = pandas.read_csv("out/motion.tsv", sep="\t")
    np.testing.assert_allclose(motion["trans_x"], -3 * SHIFTS, atol=0.02)
    assert Path("out/motion.tsv").read_text().splitlines()[1].endswith("\tn/a")
    bold = nibabel.load("out/bold.nii.gz")
    assert (bold.shape, bold.get_data_dtype(), bold.header.get_zooms()) == (scan.shape, np.float32, (3, 3, 4, 2))
    timing = json.loads(Path("out/bold.json").read_text())
    assert timing == {"RepetitionTime": 2, "StartTime": 0.75, "SliceTimingCorrected": True}
    assert nibabel.load("out/mask.nii.gz").get_fdata()[10, 11, [0, 7]].tolist() == [0, 1]


def test_another_image_can_be_the_reference(medgpu, scan):
    nibabel.Nifti1Image(scan[..., 0], np.diag([-3, 3, 4, 1])).to_filename("first.nii")
    assert medgpu("preprocess bold.nii.gz -o out --steps motion --reference first.nii --device cpu").code == 0
    np.testing.assert_allclose(pandas.read_csv("out/motion.tsv", sep="\t")["trans_x"], -3 * SHIFTS, atol=0.02)


def test_one_step_alone_leaves_the_rest_as_it_was(medgpu, scan):
    assert medgpu("preprocess", "bold.nii.gz", "-o", "out", "--steps", "motion", "--device", "cpu")[0] == 0
    np.testing.assert_allclose(nibabel.load("out/bold.nii.gz").get_fdata()[..., 3], scan[..., 3], atol=0.01)
    assert json.loads(Path("out/bold.json").read_text()) == json.loads(Path("bold.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-o", "."], "would be overwritten"), (["-o", "out", "--steps", "motion,blur"], "not 'blur'")],
)
def test_a_fault_gives_one_line_and_writes_nothing(medgpu, scan, arguments, message):
    code, _, err = medgpu("preprocess", "bold.nii.gz", *arguments)
    assert code == 2 and message in err and len(err.splitlines()) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["bold.json", "bold.nii.gz"]
