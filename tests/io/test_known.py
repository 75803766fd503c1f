"""What is known of an image survives its files, and is read from other tools'."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.result import Map, Record
from napari_medgpu.io import as_stack, as_volume, load
from napari_medgpu.io.metadata.known_text import packed_mask, unpacked_mask

AFFINE = np.diag([2.0, 2.0, 3.0, 1.0])
SUFFIXES = [".nii", ".nii.gz", ".hdr", ".img.gz", ".mgz", ".nrrd", ".mif", ".mif.gz"]


def scan(frames=None, seed=0):
    shape = (5, 6, 7) if frames is None else (frames, 5, 6, 7)
    return mg.Volume(np.random.default_rng(seed).random(shape, np.float32), AFFINE)


def p_map():
    inside = np.zeros((5, 6, 7), bool)
    inside[1:4, 2:, :5] = True
    source = scan().knowing(entities={"sub": "Smith", "run": "2"}).after("smoothed", "filters.smooth", fwhm_mm=4.0)
    item = Map(source.scatter(source.data[inside], inside, "p", outside=1), "p", "Corrected p", threshold=0.05)
    return Record("fmri.subject_test").result(source, [item], device="", settings={}, summary={}, mask=inside), inside


def write_table(folder, bvals, bvecs, count=7):
    np.savetxt(folder / bvals, [[0] + [1000] * (count - 1)])
    vectors = np.random.default_rng(len(bvecs)).normal(size=(3, count))
    np.savetxt(folder / bvecs, vectors / np.linalg.norm(vectors, axis=0))
    return (vectors / np.linalg.norm(vectors, axis=0)).T


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_map_keeps_its_meaning_coverage_and_history_in_every_format(tmp_path, suffix):
    result, inside = p_map()
    mg.save(result["p"], tmp_path / f"any{suffix}")
    back = mg.load(tmp_path / f"any{suffix}")
    assert back.known.meaning == Meaning("p", "Corrected p", threshold=0.05)
    assert np.array_equal(back.covered, inside)
    assert [step.action for step in back.history] == ["smoothed", "analysed"]
    assert back.known.smoothed_mm == 4
    assert back.known.identity("sub") == result["p"].known.identity("sub")
    assert np.array_equal(back.data, result["p"].data)


def test_a_nifti_file_carries_it_alone_and_names_nobody(tmp_path):
    result, inside = p_map()
    mg.save(result["p"], tmp_path / "a.nii")
    assert [file.name for file in tmp_path.iterdir()] == ["a.nii"]
    assert b"Smith" not in (tmp_path / "a.nii").read_bytes()
    assert np.array_equal(nibabel.load(tmp_path / "a.nii").get_fdata().T, result["p"].data)
    assert np.array_equal(as_volume(nibabel.load(tmp_path / "a.nii")).covered, inside)


def test_values_that_another_program_changed_keep_only_their_history(tmp_path):
    mg.save(p_map()[0]["p"], tmp_path / "p.nii.gz")
    image = nibabel.load(tmp_path / "p.nii.gz")
    nibabel.save(nibabel.Nifti1Image(1 - image.get_fdata(), image.affine, image.header), tmp_path / "q.nii.gz")
    back = mg.load(tmp_path / "q.nii.gz")
    assert back.known.meaning is None
    assert back.covered is None
    assert back.known.smoothed_mm == 4


def test_a_damaged_record_gives_a_warning_and_the_image_opens(tmp_path):
    result, _ = p_map()
    mg.save(result["p"], tmp_path / "p.nii")
    (tmp_path / "p.nii").write_bytes((tmp_path / "p.nii").read_bytes().replace(b'"history":[', b'"history":{'))
    with pytest.warns(mg.MedGPUWarning, match="damaged"):
        assert np.array_equal(mg.load(tmp_path / "p.nii").data, result["p"].data)


def test_smoothing_adds_up_through_files_and_nibabel_images(tmp_path):
    mg.save(mg.filters.smooth(scan(), 3, device="cpu"), tmp_path / "once.nii.gz")
    twice = mg.filters.smooth(nibabel.load(tmp_path / "once.nii.gz"), 4, device="cpu")
    nibabel.save(twice, tmp_path / "twice.nii.gz")
    assert mg.load(tmp_path / "twice.nii.gz").known.smoothed_mm == pytest.approx(5)


def test_a_stack_keeps_what_is_known_of_each_map_in_its_own_voxel_order(tmp_path):
    result, inside = p_map()
    mirror = AFFINE @ [[-1, 0, 0, 6], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    mirrored = mg.Volume(result["p"].data[..., ::-1], mirror).knowing(covered=inside[..., ::-1])
    mg.save(as_stack([result["p"], mirrored, scan()], "maps"), tmp_path / "all.nii.gz")
    members = mg.load(tmp_path / "all.nii.gz").known.members
    assert np.array_equal(members[0].covered, inside)
    assert np.array_equal(members[1].covered, inside)
    assert members[2].covered is None


def test_a_result_records_its_mask_gradients_history_and_the_readers_warnings(tmp_path):
    gradients = Gradients([0, 1000], [[0, 0, 0], [0, 0.6, 0.8]])
    source = scan(2).with_data(scan(2).data, gradients=gradients, notes=("No orientation.",))
    source = source.after("denoised", "denoise.adaptive", sigma=2.0)
    inside = source.data[0] > 0.5
    item = Map(source.scatter(source.data[0][inside], inside, "fa"), "fraction", "FA")
    mg.save(Record("dmri.fit").result(source, [item], device="", settings={}, summary={}, mask=inside), tmp_path / "r")
    back = mg.load(tmp_path / "r")
    assert np.array_equal(back.mask.data, inside)
    assert np.array_equal(back.mask.affine, AFFINE)
    assert np.allclose(back.gradients.bvecs, gradients.bvecs)
    assert [(step.action, step.details) for step in back.history] == [("denoised", {"sigma": 2.0})]
    assert back.warnings == ("No orientation.",)


@pytest.mark.parametrize(
    ("name", "sidecar", "actions", "fwhm"),
    [
        ("sub-1_task-a_bold", {}, [], 0),
        ("sub-1_task-a_desc-preproc_bold", {"SkullStripped": True}, ["motion-corrected", "masked"], 0),
        ("sub-1_task-a_desc-smoothAROMAnonaggr_bold", {}, ["cleaned", "smoothed"], 6),
        ("sub-1_task-a_desc-unsmoothed_bold", {}, [], 0),
        (
            "sub-1_task-a_desc-denoisedSmoothed_bold",
            {"FWHM": 4, "SoftwareFilters": {"Bandpass filter": {}}},
            ["cleaned", "band-passed", "smoothed"],
            4,
        ),
        ("dwi_denoised", {}, ["denoised"], 0),
        ("dwi_not_denoised", {}, [], 0),
    ],
)
def test_other_tools_names_and_sidecars_give_the_history(tmp_path, name, sidecar, actions, fwhm):
    mg.save(scan(3), tmp_path / f"{name}.nii")
    (tmp_path / f"{name}.json").write_text(json.dumps(sidecar))
    known = mg.load(tmp_path / f"{name}.nii").known
    assert [step.action for step in known.history] == actions
    assert known.smoothed_mm == fwhm


def test_spm_s_smoothing_is_read_from_its_description(tmp_path):
    image = nibabel.Nifti1Image(scan(3).data.T, AFFINE)
    image.header["descrip"] = b"spm - 3D normalized - conv(8,8,8)"
    nibabel.save(image, tmp_path / "swr.nii")
    assert mg.load(tmp_path / "swr.nii").known.smoothed_mm == 8


def test_fsl_s_layout_gives_gradients_to_its_scans_and_to_nothing_else(tmp_path):
    for name, volume in {"data": scan(7), "other": scan(7), "nodif_brain_mask": scan(), "bold": scan(9)}.items():
        mg.save(volume, tmp_path / f"{name}.nii.gz")
    vectors = write_table(tmp_path, "bvals", "bvecs")
    for name in ("data", "other"):
        assert np.allclose(load(tmp_path / f"{name}.nii.gz").gradients.bvecs, vectors)
    for name in ("nodif_brain_mask", "bold"):
        beside = load(tmp_path / f"{name}.nii.gz")
        assert beside.gradients is None
        assert not beside.notes


def test_eddy_s_rotated_vectors_win_over_the_folders(tmp_path):
    mg.save(scan(7), tmp_path / "data.nii.gz")
    shutil.copy(tmp_path / "data.nii.gz", tmp_path / "eddy.nii.gz")
    write_table(tmp_path, "bvals", "bvecs")
    rotated = write_table(tmp_path, "bvals", "eddy.eddy_rotated_bvecs")
    assert np.allclose(load(tmp_path / "eddy.nii.gz").gradients.bvecs, rotated)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=3, max_side=9)), st.booleans())
def test_any_mask_survives_packing(mask, transposed):
    mask = mask.T if transposed else mask
    assert np.array_equal(unpacked_mask(packed_mask(mask), mask.shape), mask)
