"""`load` and `save`, against nibabel."""

import errno
import gzip
import json

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg

AFFINE = np.array([[0, 1.9, 0.5, -30], [-2, 0, 0, 12], [0, -0.5, 1.9, 7], [0, 0, 0, 1]])
VALUES = np.random.default_rng(0).integers(0, 100, (6, 5, 4, 3)).astype(np.int16)


def write(path, step=2.0, units=("mm", "sec")):
    image = nibabel.Nifti1Image(VALUES, AFFINE)
    image.header["pixdim"][4] = step
    image.header.set_xyzt_units(*units)
    nibabel.save(image, path)
    return path


@given(
    kind=st.sampled_from(
        [
            (nibabel.Nifti1Image, ".nii"),
            (nibabel.Nifti2Image, ".nii"),
            (nibabel.Nifti1Pair, ".img"),
            (nibabel.Nifti2Pair, ".hdr"),
        ]
    ),
    compression=st.sampled_from(["", ".gz"]),
    dtype=st.sampled_from(["u1", "i2", "i4", "f4", "f8"]),
    order=st.sampled_from("<>"),
    scaled=st.booleans(),
    shape=st.lists(st.integers(2, 5), min_size=2, max_size=4),
    saved_as=st.sampled_from([".nii", ".NII.GZ", ".hdr", ".img.gz"]),
)
def test_values_and_affine_survive_loading_and_saving(
    tmp_path_factory, kind, compression, dtype, order, scaled, shape, saved_as
):
    folder = tmp_path_factory.mktemp("round trip é")
    values = np.random.default_rng(0).uniform(0, 99, shape)
    image = kind[0](values if scaled else values.astype(dtype), AFFINE, kind[0].header_class(endianness=order))
    image.set_data_dtype(dtype)
    image.to_filename(source := folder / f"a.b{kind[1]}{compression}")
    volume = mg.load(source)
    np.testing.assert_allclose(volume.data.T, nibabel.load(source).get_fdata(), rtol=1e-6)
    assert volume.data.dtype.isnative and (scaled or volume.data.dtype == dtype) and volume.name == "a.b"
    mg.save(volume, folder / f"out{saved_as}")
    saved = nibabel.load(folder / f"out{saved_as}")
    np.testing.assert_array_equal(saved.get_fdata(), volume.data.T)
    np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        *(f"files/nifti/{name}.nii.gz" for name in ("zstat1", "example4d", "example_nifti2", "someones_epi", "mniLR")),
        *("files/nifti/anatomical.nii", "files/nifti/functional.nii", "files/analyze/avg152T1.hdr.gz"),
        *("files/derived/pair.img", "files/derived/vector5d.nii.gz", "fmri/group_emoreg/con_00810001.hdr"),
    ],
)
def test_a_real_file_keeps_its_values_and_header(data, tmp_path, name):
    original = nibabel.load(data(name))
    mg.save(mg.load(data(name)), tmp_path / "copy.nii.gz")
    copy = nibabel.load(tmp_path / "copy.nii.gz")
    np.testing.assert_allclose(copy.get_fdata().squeeze(), original.get_fdata().squeeze(), rtol=1e-6)
    np.testing.assert_allclose(copy.affine, original.affine, atol=1e-4)
    if isinstance(original, nibabel.Nifti1Pair):
        assert copy.header["qform_code"] == original.header["qform_code"]
        assert copy.header.get_intent()[:2] == original.header.get_intent()[:2]
        assert copy.header["pixdim"][4] == original.header["pixdim"][4]


def test_a_plain_file_is_mapped_and_never_written_through(tmp_path):
    volume = mg.load(write(tmp_path / "a.nii"))
    assert isinstance(volume.data, np.memmap)
    volume.data[:] = 0
    np.testing.assert_array_equal(nibabel.load(tmp_path / "a.nii").dataobj, VALUES)


@pytest.mark.parametrize(
    ("step", "unit", "sidecar", "tr", "note"),
    [
        (0.72, "sec", None, 0.72, ""),
        (2000, "msec", None, 2, ""),
        (2000, "sec", None, None, "is it in ms?"),
        (1, "unknown", None, None, ""),
        (0, "sec", b'\xef\xbb\xbf{"RepetitionTime": 2}', 2, ""),
        (1, "sec", '{"RepetitionTime": "2"}'.encode("utf-16"), 2, "its header says 1 s"),
        (2, "sec", b'{"RepetitionTime": 2000}', 2, "RepetitionTime in a.json is ignored"),
        (2, "sec", b'{"RepetitionTime": 2,}', 2, "cannot be read as JSON"),
        (2, "sec", b'{"SliceTiming": [0, "x"]}', 2, "SliceTiming in a.json is ignored"),
    ],
)
def test_the_tr_comes_from_the_sidecar_or_the_header(tmp_path, recwarn, step, unit, sidecar, tr, note):
    if sidecar:
        (tmp_path / "a.json").write_bytes(sidecar)
    volume = mg.load(write(tmp_path / "a.nii.gz", step, ("mm", unit)))
    said = "".join(str(warning.message) for warning in recwarn if warning.category is mg.MedGPUWarning)
    assert volume.tr == tr and note in said and bool(note) == bool(said)


def test_lengths_become_millimetres(tmp_path):
    np.testing.assert_allclose(
        mg.load(write(tmp_path / "a.nii", units=("micron", "sec"))).affine[:3], AFFINE[:3] / 1000, atol=1e-8
    )


def test_timing_is_saved_and_a_sidecar_keeps_its_other_fields(tmp_path):
    (tmp_path / "a.json").write_text('{"TaskName": "é", "RepetitionTime": 9}', encoding="utf-8")
    mg.save(mg.Volume(VALUES.T, AFFINE, tr=1.5, slice_times=[0, 0.5, 0, 0.5]), tmp_path / "a.nii")
    volume = mg.load(tmp_path / "a.nii")
    assert (volume.tr, volume.slice_times, volume.notes) == (1.5, (0, 0.5, 0, 0.5), ())
    assert json.loads((tmp_path / "a.json").read_bytes())["TaskName"] == "é"


def claiming(shape):
    def spoil(content):
        return content[:40] + np.array([len(shape), *shape], "<i2").tobytes() + content[42 + 2 * len(shape) :]

    return spoil


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: b"not an image\n" * 99, "not a NIfTI or Analyze image"),
        (lambda content: content[:100], "cut short"),
        (lambda content: content[:-10], "more than the file holds"),
        (claiming((30000, 30000, 30000)), r"claims 30000x30000x30000 voxels \(54 TB\)"),
        (claiming((6, -5, 4)), "damaged"),
        (lambda content: content[:70] + b"\x77\x77" + content[72:], "damaged"),
        (lambda content: content[:280] + bytes(48) + content[328:], "singular"),
    ],
)
def test_a_damaged_file_is_explained(tmp_path, spoil, message, compress):
    content = spoil(write(tmp_path / "a.nii").read_bytes())
    path = tmp_path / ("bad.nii.gz" if compress else "bad.nii")
    path.write_bytes(gzip.compress(content) if compress else content)
    with pytest.raises(mg.MedGPUError, match=message) as raised:
        mg.load(path)
    assert "bad" in str(raised.value)


@given(at=st.integers(0, 347), junk=st.binary(min_size=1, max_size=8))
def test_any_damage_to_a_header_gives_an_image_or_a_message(tmp_path_factory, at, junk):
    path = write(tmp_path_factory.mktemp("damage") / "a.nii")
    content = path.read_bytes()
    path.write_bytes(content[:at] + junk + content[at + len(junk) :])
    try:
        assert mg.load(path).data.nbytes <= 4 * len(content)
    except mg.MedGPUError as error:
        assert "\n" not in str(error)


def test_a_cut_or_corrupt_gzip_stream_is_noticed(tmp_path):
    content = write(tmp_path / "a.nii.gz").read_bytes()
    for spoilt in (content[:-40], content[:-4], content[:-8] + bytes(4) + content[-4:], content[:20]):
        (tmp_path / "a.nii.gz").write_bytes(spoilt)
        with pytest.raises(mg.MedGPUError, match="truncated or corrupt"):
            mg.load(tmp_path / "a.nii.gz")


def test_missing_empty_and_foreign_files_are_told_apart(tmp_path):
    (tmp_path / "empty.nii").touch()
    (tmp_path / "notes.txt").write_text("x")
    write(tmp_path / "half.hdr").with_suffix(".img").unlink()
    expected = {"gone.nii": "does not exist", "empty.nii": "is empty", "notes.txt": "not named like an image"}
    for name, message in (expected | {"half.hdr": "needs half.img", "": "is a folder"}).items():
        with pytest.raises(mg.MedGPUError, match=message):
            mg.load(tmp_path / name)


def test_a_download_that_was_unpacked_but_not_renamed_opens(tmp_path):
    np.testing.assert_array_equal(mg.load(write(tmp_path / "a.nii").rename(tmp_path / "a.nii.gz")).data, VALUES.T)


def test_a_failed_save_leaves_the_old_files_whole(tmp_path, monkeypatch):
    write(tmp_path / "labels.nii.gz")
    mg.save(mg.cluster.kmeans(1 - np.eye(3), 2), tmp_path / "result")
    result = mg.cluster.kmeans(np.eye(3), 2)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("napari_medgpu.io.images.write_sidecar", full)
    for thing, path in ((np.eye(3), tmp_path / "labels.nii.gz"), (result, tmp_path / "result")):
        with pytest.raises(mg.MedGPUError, match="No space left"):
            mg.save(thing, path)
        assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        (np.eye(2, dtype=bool), "u1"),
        (np.eye(2, dtype=int), "i4"),
        (np.full((2, 2), 2**40), "i8"),
        (np.ones((2, 40000), "f2"), "f4"),
    ],
)
def test_types_and_sizes_that_nifti1_lacks_are_saved_without_loss(tmp_path, values, stored):
    mg.save(values, tmp_path / "a.nii")
    image = nibabel.load(tmp_path / "a.nii")
    assert image.get_data_dtype() == stored
    np.testing.assert_array_equal(image.dataobj, values.T)


def test_the_slice_times_of_another_scan_are_not_inherited(tmp_path):
    mg.save(mg.Volume(np.zeros((2, 7, 3, 3)), tr=2, slice_times=np.arange(7) / 4), tmp_path / "a.nii")
    with pytest.raises(mg.MedGPUError, match="do not fit"):
        mg.save(mg.Volume(VALUES.T, tr=2), tmp_path / "a.nii")


def test_sidecars_that_are_already_right_are_not_rewritten(tmp_path):
    texts = {"a.bval": "0\t1e3\t1e3", "a.bvec": "0 1 0\n0 0 1\n0 0 0", "a.json": '{"RepetitionTime":2}'}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    mg.save(mg.load(write(tmp_path / "a.nii")), tmp_path / "a.nii.gz")
    assert {name: (tmp_path / name).read_text() for name in texts} == texts


@pytest.mark.parametrize(("kind", "name"), [(nibabel.Nifti1Image, "a.nii"), (nibabel.AnalyzeImage, "a.img")])
def test_a_guessed_orientation_is_announced(tmp_path, kind, name):
    kind(VALUES, None).to_filename(tmp_path / name)
    with pytest.warns(mg.MedGPUWarning, match="left and right are a guess"):
        mg.save(mg.load(tmp_path / name), tmp_path / "b.nii")
    copy = nibabel.load(tmp_path / "b.nii")
    np.testing.assert_array_equal(copy.affine, nibabel.load(tmp_path / name).affine)
    assert copy.header["sform_code"] == 0


@pytest.mark.parametrize("name", ["b.nii", "b.nrrd", "b.mif"])
def test_a_guessed_orientation_stays_a_guess_when_saved(tmp_path, name):
    image = nibabel.Spm2AnalyzeImage(VALUES, None)
    image.header["origin"][:3] = 1, 3, 2  # which only an sform can keep
    image.to_filename(tmp_path / "a.img")
    with pytest.warns(mg.MedGPUWarning, match="left and right are a guess"):
        mg.save(mg.load(tmp_path / "a.img"), tmp_path / name)
    with pytest.warns(mg.MedGPUWarning, match="left and right are a guess"):
        copy = mg.load(tmp_path / name)
    np.testing.assert_allclose(copy.affine, nibabel.load(tmp_path / "a.img").affine)


def test_a_result_is_not_saved_under_the_name_of_an_image(tmp_path):
    with pytest.raises(mg.MedGPUError, match=r"save result\['labels'\]"):
        mg.save(mg.cluster.kmeans(np.eye(3), 2), tmp_path / "labels.nii.gz")


def test_a_nibabel_image_gets_the_warnings_that_its_file_would(tmp_path):
    mg.save(mg.Volume(np.arange(40.0).reshape(5, 2, 2, 2), tr=1), tmp_path / "bold.nii")
    (tmp_path / "bold.json").write_text('{"RepetitionTime": 2}')
    with pytest.warns(mg.MedGPUWarning, match="as in its sidecar"):
        mg.filters.smooth(nibabel.load(tmp_path / "bold.nii"), 2, device="cpu")
