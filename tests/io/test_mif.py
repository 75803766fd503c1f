"""MRtrix's images, against files that MRtrix wrote and files whose truth is known."""

import itertools
import shutil
import subprocess

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import formats
from support.commands import app
from support.formats import AFFINE, VALUES, affines
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner
from napari_medgpu.io import load
from napari_medgpu.io.images import as_labels, holds_labels

GRADIENTS = Gradients([0, 700, 2000], [[0, 0, 0], [0.6, 0, 0.8], [-0.8, 0.6, 0]])


@given(ranks=st.sampled_from(list(itertools.permutations(range(3)))), signs=st.text("+-", min_size=4, max_size=4))
def test_any_layout_gives_the_stored_order(tmp_path_factory, ranks, signs):
    volume = load(formats.mif(tmp_path_factory.mktemp("mif") / "a.mif", VALUES, AFFINE, 2, (*ranks, 3), signs))
    np.testing.assert_array_equal(volume.data, VALUES[:: -1 if signs[3] == "-" else 1])
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-9)


def test_scaling_and_slice_times_follow_the_header(tmp_path):
    # The header's k is the fastest axis of the file, and runs backwards.
    keys = "scaling: 10,0.5 # a comment\nSliceTiming: 0,0.1,0.2,0.3,0.4,0.5\nSliceEncodingDirection: k\n"
    volume = load(formats.mif(tmp_path / "a.mif", VALUES, AFFINE, 2, keys=keys))
    np.testing.assert_allclose(volume.data, 10 + VALUES / 2)
    assert (volume.slice_times, volume.header.slice_axis) == ((0.5, 0.4, 0.3, 0.2, 0.1, 0), 0)


def test_vectors_lengths_scale_the_b_values_and_a_faulty_table_is_told(tmp_path):
    keys = "dw_scheme: 0,0,0,0\ndw_scheme: 0,0.5,0,2000\n"
    gradients = load(
        formats.mif(tmp_path / "a.mif", VALUES, AFFINE, 2, keys=keys + "dw_scheme: 1,0,0,2000\n")
    ).gradients
    assert (gradients.bvals.tolist(), gradients.frame) == ([0, 500, 2000], "scanner")
    volume = load(formats.mif(tmp_path / "b.mif", VALUES, AFFINE, 2, keys=keys))
    assert volume.gradients is None and "do not fit" in volume.notes[0]


@given(affine=affines(), suffix=st.sampled_from([".mif", ".mif.gz"]), dtype=st.sampled_from(["i1", "u2", "f4", "f8"]))
def test_a_file_alone_holds_the_whole_scan(tmp_path_factory, affine, suffix, dtype):
    path = tmp_path_factory.mktemp("mif") / f"a{suffix}"
    gradients = Gradients(GRADIENTS.bvals, GRADIENTS.bvecs * [[1], [0.5], [1]])
    scan = mg.Volume(VALUES.astype(dtype), affine, tr=1, slice_times=[0, 0.5, 0.25, 0.75], gradients=gradients)
    mg.save(scan.knowing(entities={"sub": "01"}).after("denoised", "another tool"), path)
    assert list(path.parent.iterdir()) == [path]
    again = load(path)
    np.testing.assert_array_equal(again.data, scan.data, strict=True)
    np.testing.assert_allclose(again.affine, affine, atol=1e-9)
    np.testing.assert_allclose(again.gradients.bvecs, gradients.bvecs @ fsl_to_scanner(affine).T, atol=1e-9)
    np.testing.assert_allclose(again.gradients.lengths, gradients.lengths)
    assert again.gradients.bvals.tolist() == [0, 700, 2000]
    assert (again.tr, again.slice_times, again.history[0].by) == (1, scan.slice_times, "another tool")
    assert again.known.identity("sub") == scan.knowing(entities={"sub": "01"}).known.identity("sub")


def test_labels_stay_labels_until_their_values_change(tmp_path):
    mg.save(as_labels(mg.Volume(VALUES[0, :1])), path := tmp_path / "a.mif")
    assert holds_labels(load(path)) and not load(path).placed
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert not holds_labels(load(path))


def test_mrtrixs_own_files(data):
    slow, fast = (load(data(f"tracts/files/{name}.mif")) for name in ("4d", "4d_time_fastest_changing"))
    np.testing.assert_array_equal(slow.data, fast.data)
    np.testing.assert_array_equal(fast.affine[:3], [[-4, 0, 0, -116], [0, 4, 0, 108], [0, 0, 6, 0]])
    fa = load(data("tracts/files/mrtrix_fa.mif"))
    assert (fa.gradients, fa.notes, fast.tr) == (None, (), 5)
    mask = load(data("tracts/files/mask_1bit.mif")).data
    assert np.count_nonzero(np.diff(mask)) < 2.5 * mask.any(axis=-1).sum()  # bits in the wrong order fray each row


def test_convert_keeps_a_real_scans_gradients_and_drops_its_patient(data, tmp_path):
    source = data("tracts/files/mrtrix_dwi.mif")
    for arguments in ([source, tmp_path / "a.nii"], [tmp_path / "a.nii", tmp_path / "b.mif.gz"]):
        outcome = CliRunner().invoke(app, ["convert", *map(str, arguments)])
        assert outcome.exit_code == 0, outcome.output
    np.testing.assert_allclose(load(tmp_path / "b.mif.gz").gradients.bvecs, load(source).gradients.bvecs, atol=1e-5)
    np.testing.assert_array_equal(load(tmp_path / "b.mif.gz").data, load(source).data)
    assert not any(b"TOURNIER" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("mrconvert"), reason="needs MRtrix3")
@pytest.mark.parametrize("suffix", [".mif", ".mif.gz"])
def test_mrtrix_reads_what_is_written(tmp_path, suffix):
    scan = mg.Volume(VALUES, AFFINE, tr=2, gradients=GRADIENTS, slice_times=[0, 1, 0.5, 1.5])
    mg.save(scan.knowing(entities={"sub": "01"}).after("denoised", "another tool"), tmp_path / f"a{suffix}")
    for arguments in (f"a{suffix} b.nii -export_grad_fsl b.bvec b.bval", f"a{suffix} c.mif -strides -3,2,-1,4"):
        subprocess.run(["mrconvert", *arguments.split()], cwd=tmp_path, check=True)
    image = nibabel.load(tmp_path / "b.nii")
    np.testing.assert_array_equal(image.dataobj, VALUES.T)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-4)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "b.bvec").T, GRADIENTS.bvecs, atol=1e-5)
    turned = load(tmp_path / "c.mif")
    np.testing.assert_array_equal(turned.data_on_grid_of(scan), VALUES)
    assert (turned.history[0].by, turned.header.slice_axis, turned.slice_times) == ("another tool", 0, (1.5, 0.5, 1, 0))


def test_a_batch_takes_a_folder_of_them(tmp_path):
    for name in ("sub-01_dwi.mif", "sub-02_dwi.mif.gz"):
        mg.save(mg.Volume(VALUES, AFFINE, gradients=GRADIENTS), tmp_path / "in" / name)
    arguments = ["batch", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--run", "smooth --fwhm 3"]
    outcome = CliRunner().invoke(app, [*arguments, "--device", "cpu"])
    assert outcome.exit_code == 0, outcome.output
    outputs = [load(path) for path in (tmp_path / "out").rglob("*.nii.gz")]
    assert len(outputs) == 2
    for output in outputs:
        np.testing.assert_allclose(output.gradients.bvecs, GRADIENTS.bvecs, atol=1e-6)
