"""Damaged files in every format, disks that fail, and patients' names."""

import gzip
import json
import shutil
import sys
import traceback
import tracemalloc
import warnings
import zlib
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import formats
from support.formats import AFFINE, PATIENT, VALUES

import napari_medgpu as mg
from napari_medgpu.io import load, load_all
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.names import halves

KINDS = [*formats.WRITERS, ".par"]
TEXT = [".head", ".nhdr", ".mhd", ".par"]


def write(folder, kind, name="bad"):
    if kind != ".par":
        return formats.WRITERS[kind](folder / f"{name}{kind}", VALUES, AFFINE, 2)
    source = Path(nibabel.__file__).parent / "tests" / "data" / "phantom_EPI_asc_CLEAR_2_1.PAR"
    shutil.copy(source.with_suffix(".REC"), folder / f"{name}.rec")
    (folder / f"{name}.par").write_bytes(source.read_bytes().replace(b":   phantom", f":   {PATIENT}".encode()))
    return folder / f"{name}.par"


def voxel_file(path):
    return path.with_suffix(".raw") if path.suffix in (".nhdr", ".mhd") else halves(path)[1]


def opens_or_is_explained(path):
    try:
        assert all(volume.data.size < 1e6 and PATIENT not in str(volume.notes) for volume in load_all(path))
    except mg.MedGPUError as error:
        assert "\n" not in str(error) and "bad" in str(error)
        assert PATIENT not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.9])
def test_a_truncated_file_is_refused(tmp_path, kind, share):
    for half in (lambda path: path, voxel_file):
        file = half(path := write(tmp_path, kind))
        file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
        if kind == ".hdr" and share == 0.9 and file == path:  # only its extension is cut, which is not read
            continue
        with pytest.raises(mg.MedGPUError, match=r"bad\..*(empty|truncated|cut short|damaged|is not a|missing)"):
            load(path)


@pytest.mark.parametrize("kind", [".hdr", *TEXT])
def test_a_missing_half_is_noticed(tmp_path, kind):
    voxel_file(path := write(tmp_path, kind)).unlink()
    with pytest.raises(mg.MedGPUError, match="which is missing"):
        load(path)
    if kind not in (".nhdr", ".mhd"):
        other = voxel_file(write(tmp_path, kind))
        path.unlink()
        with pytest.raises(mg.MedGPUError, match=f"needs bad{kind}"):
            load(other)


@pytest.mark.parametrize("kind", [".nii.gz", ".mgz", ".mnc.gz", ".nrrd", ".mha", ".mif.gz"])
def test_a_wrong_checksum_is_noticed(tmp_path, kind):
    path = write(tmp_path, kind)
    if kind == ".mha":
        formats.metaimage(path, VALUES, AFFINE, 2, zlib.compress(VALUES.tobytes()), CompressedData=True)
    content, at = bytearray(path.read_bytes()), -2 if kind == ".mha" else -6
    content[at] ^= 1
    path.write_bytes(content)
    with pytest.raises(mg.MedGPUError, match="truncated or corrupt"):
        load(path)


@pytest.mark.parametrize("kind", [".head", ".nrrd", ".mha"])
def test_a_singular_affine_is_refused(tmp_path, kind):
    path = formats.WRITERS[kind](tmp_path / f"a{kind}", VALUES, AFFINE[:, [0, 0, 2, 3]], 2)
    with pytest.raises(mg.MedGPUError, match="singular"):
        load(path)


def claim_terabytes(path, kind):
    content = path.read_bytes()
    packed = kind in (".nii.gz", ".mgz", ".mnc.gz", ".mif.gz")
    content = gzip.decompress(content) if packed else content
    if kind in (".nii", ".nii.gz", ".hdr"):
        content = content[:42] + np.full(3, 30000, "<i2").tobytes() + content[48:]
    elif kind in (".mgh", ".mgz"):
        content = content[:4] + np.full(3, 30000, ">i4").tobytes() + content[16:]
    elif kind.startswith(".mif"):
        content = content.replace(b"dim: 5,4,6", b"dim: 30000,30000,30000")
    elif kind == ".mnc.gz":
        for name in (b"xspace\0\0", b"yspace\0\0", b"zspace\0\0"):
            at = content.index(name) + len(name)
            content = content[:at] + (30000).to_bytes(4) + content[at + 4 :]
    else:
        content = content.replace(b"6 5 4", b"30000 30000 30000").replace(b"   64   64 ", b" 999999 999999 ")
    path.write_bytes(gzip.compress(content) if packed else content)
    if kind == ".mnc":
        with h5py.File(path, "r+") as file:
            del file["minc-2.0/image/0/image"]
            file.create_dataset("minc-2.0/image/0/image", (30000,) * 3, "i2", chunks=(8, 8, 8))


@pytest.mark.parametrize("kind", KINDS)
def test_a_claim_of_terabytes_is_refused_before_allocating(tmp_path, kind):
    load(path := write(tmp_path, kind))
    claim_terabytes(path, kind)
    tracemalloc.start()
    try:
        with pytest.raises(mg.MedGPUError, match="its header claims"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()


def test_a_gzip_bomb_is_not_unpacked(tmp_path, monkeypatch):
    zeros = gzip.compress(bytes(1 << 24))
    content = write(tmp_path, ".nii").read_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(content) + 4 * zeros + b"\x1f\x8b never reached")
    np.testing.assert_array_equal(load(tmp_path / "a.nii.gz").data, VALUES)
    honest = content[:42] + np.full(3, 200, "<i2").tobytes() + content[48:]
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(honest) + 4 * zeros)
    monkeypatch.setattr(voxels, "free_memory", lambda: 1 << 24)
    with pytest.raises(mg.MedGPUError, match=r"does not fit in memory: .* \(48 MB\)"):
        load(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != ".mnc"])  # HDF5's structure is h5py's to read
@given(at=st.floats(0, 1), junk=st.binary(min_size=1, max_size=6), packed=st.booleans())
def test_any_damaged_bytes_give_an_image_or_a_message(tmp_path_factory, kind, at, junk, packed):
    path = write(tmp_path_factory.mktemp("damage"), kind)
    inside = path.read_bytes()[:2] == b"\x1f\x8b" and not packed
    content = gzip.decompress(path.read_bytes()) if inside else path.read_bytes()
    start = int(at**3 * len(content))
    content = content[:start] + junk + content[start + len(junk) :]
    path.write_bytes(gzip.compress(content) if inside else content)
    opens_or_is_explained(path)


@pytest.mark.parametrize("kind", TEXT)
@settings(max_examples=60)
@given(
    random=st.randoms(),
    word=st.sampled_from(
        ["", "0", "-1", "1", "nan", "inf", "1e400", "1e30", "9" * 30, "none", "\n", "1,5", "%s", PATIENT]
    ),
)
def test_any_wrong_word_in_a_header_gives_an_image_or_a_message(tmp_path_factory, kind, random, word):
    path = write(tmp_path_factory.mktemp("words"), kind)
    lines = [line.split(" ") for line in path.read_text().splitlines()]
    line = random.choice([line for line in lines if line[0] != "#" and any(line)])
    line[random.choice([place for place, text in enumerate(line) if text])] = word
    path.write_text("\n".join(map(" ".join, lines)))
    opens_or_is_explained(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_patients_name_is_never_passed_on(tmp_path, capfd, kind):
    volume = load(write(tmp_path, kind))
    for name in ("a.nii", "a.mgh", "a.nrrd", "a.mif"):
        mg.save(volume, tmp_path / "out" / name)
    assert PATIENT not in str([vars(volume), capfd.readouterr()])
    assert not any(PATIENT.encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("kind", [".par", ".mnc", ".mnc.gz", ".nrrd", ".mha", ".nii", ".mif"])
def test_a_file_and_folder_that_are_named_after_the_patient_do_not_name_the_image(tmp_path, kind):
    (folder := tmp_path / "Quixote").mkdir()
    path = write(folder, kind, name := "QUIXOTE_D_T1_dulcinea_5")
    (folder / f"{name}.bval").write_text("none")
    (folder / f"{name}.json").write_text(json.dumps({"SliceTiming": 1, "PatientName": PATIENT * (kind == ".nii")}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        volume = mg.load(path)
    mg.save(mg.cluster.kmeans(volume, 2, max_iter=1, device="cpu"), tmp_path / "out")
    told = " ".join([*(str(warning.message) for warning in caught), (tmp_path / "out/result.json").read_text()])
    assert volume.name == "D_T1_5" and "in D_T1_5.json" in told and "D_T1_5.bval" in told
    assert "quixote" not in told.lower() and "dulcinea" not in told.lower()


@pytest.mark.parametrize("name", ["Quixote", "Qui-xote"])
def test_a_name_that_is_only_the_patients_gives_way(tmp_path, name):
    assert load(write(tmp_path, ".nrrd", name)).name == "image"


@pytest.mark.parametrize(
    ("sform", "qform", "note"),
    [
        (AFFINE, AFFINE, None),
        (AFFINE @ nibabel.affines.from_matvec(np.eye(3) + np.eye(3, k=1) / 2), None, None),  # a shear is no quarrel
        (AFFINE, nibabel.affines.from_matvec(np.eye(3), (3, 4, 0)) @ AFFINE, "disagree by up to 5 mm"),
        (AFFINE, np.diag([-1, 1, 1, 1]) @ AFFINE, "mirror images"),
        (np.diag([0, 0, 0, 1]), AFFINE, "singular, so its qform is used"),
    ],
)
def test_a_qform_and_sform_that_disagree_are_told(tmp_path, sform, qform, note):
    image = nibabel.Nifti1Image(VALUES.T, None)
    image.header.set_qform(sform if qform is None else qform, 1)
    image.header.set_sform(sform, 1)
    image.to_filename(tmp_path / "a.nii")
    volume = load(tmp_path / "a.nii")
    assert [note in text for text in volume.notes] == [True] * bool(note)
    np.testing.assert_allclose(volume.affine, sform if sform[:3].any() else qform, atol=1e-5)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.img.gz", "a.mgz", "a.nrrd"])
@pytest.mark.parametrize("frames", [1, 200])
def test_a_disk_that_fills_leaves_the_old_file_whole(tmp_path, name, frames):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    mg.save(VALUES, tmp_path / name)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    values = np.random.default_rng(0).random((frames, 32, 32, 32), np.float32)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(mg.MedGPUError, match="Cannot write"):
            mg.save(values, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_file_that_is_marked_read_only_is_not_replaced(tmp_path):
    mg.save(VALUES, tmp_path / "a.nii")
    (tmp_path / "a.nii").chmod(0o444)
    with pytest.raises(mg.MedGPUError, match="read-only"):
        mg.save(VALUES + 1, tmp_path / "a.nii")
    np.testing.assert_array_equal(load(tmp_path / "a.nii").data, VALUES)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    mg.save(VALUES, tmp_path / "a.nii")
    (tmp_path / "a.nii").chmod(0o600)
    mg.save(VALUES + 1, tmp_path / "a.nii")
    assert (tmp_path / "a.nii").stat().st_mode & 0o777 == 0o600
