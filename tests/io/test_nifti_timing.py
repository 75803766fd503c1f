"""A NIfTI header's toffset and order of slices, against the standard's own table."""

import json

import nibabel
import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.io import load

RUN = np.random.default_rng(0).normal(100, 1, (40, 5, 6, 7)).astype(np.float32)
FIELDS = ("toffset", "slice_code", "slice_start", "slice_end", "slice_duration", "dim_info")
ORDER = {"slice_code": 3, "slice_end": 4, "slice_duration": 0.4}
ORDERS = {1: "01234", 2: "43210", 3: "03142", 4: "24130", 5: "20314", 6: "41302"}  # each slice's turn, as in nifti1.h


def write(path, unit="sec", **fields):
    image = nibabel.Nifti1Image(RUN.T, np.eye(4))
    image.header.set_xyzt_units("mm", unit)
    image.header["pixdim"][4] = 2 if unit == "sec" else 2000
    image.header.set_dim_info(slice=2)
    for name, value in fields.items():
        image.header[name] = value
    image.to_filename(path)
    return path


def fields_of(path):
    return [nibabel.load(path).header[name].item() for name in FIELDS]


def sampled_at(run):
    options = {"mask": "all", "fwhm": 0, "n_permutations": 20, "device": "cpu"}
    return mg.fmri.subject_test(run, "rest 20, task 20", **options).settings["start_time"][0]


@pytest.mark.parametrize("code", ORDERS)
def test_each_order_is_read_and_written(tmp_path, code):
    run = load(write(tmp_path / "a.nii", "msec", slice_code=code, slice_end=4, slice_duration=400))
    np.testing.assert_allclose(run.slice_times, [0.4 * int(turn) for turn in ORDERS[code]])
    mg.save(mg.Volume(RUN, tr=2, slice_times=run.slice_times), tmp_path / "b.nii")
    np.testing.assert_allclose(nibabel.load(tmp_path / "b.nii").header.get_slice_times(), run.slice_times, atol=1e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"toffset": 0.7},
        {"toffset": -6},
        ORDER | {"toffset": 0.25},
        ORDER | {"toffset": 30, "slice_start": 1, "slice_end": 3},
        ORDER | {"slice_duration": 0},
        ORDER | {"dim_info": 16, "slice_end": 6, "slice_duration": 0.25},
    ],
)
def test_the_fields_are_kept(tmp_path, fields):
    mg.save(load(write(tmp_path / "a.nii", **fields)), tmp_path / "b.nii")
    mg.save(load(tmp_path / "b.nii"), tmp_path / "c.nii.gz")
    assert fields_of(tmp_path / "c.nii.gz") == fields_of(tmp_path / "a.nii")


@pytest.mark.parametrize("suffix", [".nii", ".mgz", ".mif"])
@pytest.mark.parametrize(("fields", "moment"), [({"toffset": 0.7}, 0.7), (ORDER | {"toffset": 0.25}, 1.05)])
def test_the_model_is_sampled_when_the_header_says(tmp_path, fields, moment, suffix):
    mg.save(load(write(tmp_path / "a.nii", **fields)), tmp_path / f"b{suffix}")
    assert sampled_at(load(tmp_path / f"b{suffix}")) == pytest.approx(moment)


def test_correction_uses_the_header_and_rewrites_it(tmp_path):
    options = {"steps": ["slice-timing"], "device": "cpu"}
    corrected = mg.fmri.preprocess(write(tmp_path / "a.nii", toffset=1.5, **ORDER), **options)["bold"]
    named = mg.fmri.preprocess(mg.Volume(RUN, tr=2), slice_order="interleaved", **options)["bold"]
    np.testing.assert_allclose(corrected.data, named.data, atol=1e-3)
    mg.save(corrected, tmp_path / "b.nii")
    assert fields_of(tmp_path / "b.nii")[:5] == pytest.approx([2.3, 0, 0, 0, 0])
    assert load(tmp_path / "b.nii").start_time == pytest.approx(2.3)


@pytest.mark.parametrize(
    ("fields", "sidecar", "slice_times", "start_time"),
    [
        (ORDER, {"SliceTiming": [0, 1, 0, 1, 0]}, (0, 1, 0, 1, 0), None),
        (ORDER, {"SliceTimingCorrected": True, "StartTime": 0.9}, None, 0.9),
        ({"toffset": 0.7}, {"SliceTimingCorrected": True}, None, 0.7),
        ({"toffset": 0.7}, {"EchoTime": 0.03}, None, 0.7),
        ({"toffset": 0.7, "slice_code": 1}, {"EchoTime": 0.03}, None, None),
        ({"toffset": 0.4}, {"SliceTiming": [0, 1, 0, 1, 0]}, None, 0.4),  # as 3dTshift leaves a run
    ],
)
def test_a_sidecar_and_a_header_are_weighed(tmp_path, fields, sidecar, slice_times, start_time):
    (tmp_path / "a.json").write_text(json.dumps(sidecar))
    run = load(write(tmp_path / "a.nii", **fields))
    assert (run.slice_times, run.start_time, run.notes) == (slice_times, start_time, ())


@pytest.mark.parametrize("fields", [{"slice_end": 30}, {"slice_duration": 400}, {"slice_code": 99}, {"toffset": 9}])
def test_timing_that_cannot_be_right_is_told(tmp_path, fields):
    run = load(write(tmp_path / "a.nii", **(fields if "toffset" in fields else ORDER | fields)))
    assert (run.slice_times, run.start_time, len(run.notes)) == (None, None, 1)
