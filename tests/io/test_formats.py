"""Every format but DICOM, against nibabel, pynrrd and files whose truth is known."""

import bz2
import gzip
import shutil
import zlib
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import formats
from support.commands import app
from support.formats import AFFINE, LPS, VALUES, affines
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner
from napari_medgpu.io import load, load_all
from napari_medgpu.io.images import as_labels, holds_labels

NIBABEL_DATA = Path(nibabel.__file__).parent / "tests" / "data"


def same(volume, values, affine, tr=None):
    np.testing.assert_allclose(volume.data, values, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(volume.affine, affine, atol=1e-3)
    assert volume.tr == (tr and pytest.approx(tr))


@pytest.mark.parametrize("kind", formats.WRITERS)
@given(affine=affines(), frames=st.sampled_from([1, 2, 3]))
def test_any_orientation_is_read_from_every_format(tmp_path_factory, affine, kind, frames):
    values = VALUES[:frames] if frames > 1 else VALUES[0]
    path = formats.WRITERS[kind](tmp_path_factory.mktemp("Tête à") / f"my scan.é{kind}", values, affine, 1.5)
    same(volume := load(path), values, affine, 1.5 if frames > 1 else None)
    assert (volume.name, volume.data.dtype, volume.notes) == ("my scan.é", np.int16, ())


@pytest.mark.parametrize("kind", formats.WRITERS)
def test_suffixes_may_be_in_upper_case(tmp_path, kind):
    formats.WRITERS[kind](tmp_path / f"a{kind}", VALUES, AFFINE, 2)
    for file in tmp_path.iterdir():
        if file.suffix != ".raw":
            file.rename(file.with_name(file.name.upper()))
    same(load(tmp_path / f"A{kind.upper()}"), VALUES, AFFINE, 2)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgh", ".MGZ", ".nrrd"])
@given(affine=affines(), dtype=st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "f2", "f4", "f8"]))
def test_saving_keeps_values_affine_and_tr(tmp_path_factory, suffix, affine, dtype):
    path, values = tmp_path_factory.mktemp("saved") / f"é a{suffix}", VALUES.astype(dtype)
    mg.save(mg.Volume(values, affine, tr=0.72), path)
    same(volume := load(path), values, affine, 0.72)
    assert (volume.data.dtype.kind == "f") == (values.dtype.kind == "f")
    if suffix == ".nrrd":
        theirs, header = nrrd.read(str(path))
        their_affine = LPS @ nibabel.affines.from_matvec(header["space directions"][:3].T, header["space origin"])
        step = header["spacings"][3]
    else:
        image = nibabel.load(path)
        theirs, their_affine = image.dataobj, image.affine
        step = image.header.get_zooms()[3] / (1 if suffix == ".nii.gz" else 1000)
    same(mg.Volume(np.asarray(theirs).T, their_affine, tr=step), values, affine, 0.72)


@pytest.mark.parametrize("suffix", [".mgz", ".nrrd"])
def test_a_slice_keeps_its_place_and_thickness(tmp_path, suffix):
    mg.save(mg.Volume(VALUES[0, 0], AFFINE), tmp_path / f"a{suffix}")
    same(load(tmp_path / f"a{suffix}"), VALUES[0, :1], AFFINE)


def test_nrrd_keeps_labels_and_a_plain_array(tmp_path):
    mg.save(as_labels(mg.Volume(VALUES[0, 0])), tmp_path / "a.nrrd")
    volume = load(tmp_path / "a.nrrd")
    assert (holds_labels(volume), volume.placed) == (True, False)


@pytest.mark.parametrize("value", [0.1, 2**40 + 1, 1e300, np.uint64(2**64 - 1)])
def test_mgz_refuses_values_that_it_would_change(tmp_path, value):
    with pytest.raises(mg.MedGPUError, match=r"no type that holds .* Save it as \.nii\.gz"):
        mg.save(np.full((2, 2, 2), value), tmp_path / "a.mgz")
    assert not list(tmp_path.iterdir())


def test_a_format_that_is_only_read_is_not_written(tmp_path):
    with pytest.raises(mg.MedGPUError, match=r"\.mnc files are only read"):
        mg.save(VALUES, tmp_path / "a.mnc")


@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
@pytest.mark.parametrize("channels", ["RGB", "RGBA"])
def test_colour_channels_are_frames_and_are_saved_as_colour(tmp_path, channels, suffix):
    values = np.random.default_rng(0).integers(0, 256, (4, 5, 6, len(channels)), np.uint8)
    colours = values.view([(channel, "u1") for channel in channels])[..., 0]
    nibabel.Nifti1Image(colours, AFFINE).to_filename(tmp_path / "a.nii.gz")
    with pytest.warns(mg.MedGPUWarning, match="its frames are its channels: red, green, blue"):
        same(volume := mg.load(tmp_path / "a.nii.gz"), values.T, AFFINE)
    mg.save(volume, tmp_path / f"b{suffix}")
    mg.save(load(tmp_path / f"b{suffix}"), tmp_path / "c.nii")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "c.nii").dataobj, colours)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.HEAD"])
def test_complex_values_give_a_magnitude_and_a_phase(tmp_path, name):
    values, path = (VALUES * np.exp(1j * VALUES[::-1] / 40)).astype(np.complex64), tmp_path / name
    if name == "a.nrrd":
        fields = {"kinds": "complex domain domain domain list", "spacings": "nan nan nan nan 2"}
        directions = f"none {formats.vectors((LPS @ AFFINE)[:3, :3].T)} none"
        parts = values[..., None].view("f4")
        formats.nrrd_file(path, parts, AFFINE, 2, **fields, **{"space directions": directions})
    else:
        formats.WRITERS[name[1:].lower()](path, values, AFFINE, 2)
    with pytest.warns(mg.MedGPUWarning, match="holds 'a_phase' beside 'a_magnitude', which is used"):
        same(mg.load(path), np.abs(values), AFFINE, 2)
    same(mg.load(path, series="phase"), np.angle(values), AFFINE, 2)


def test_a_5d_file_holds_several_images_and_none_is_chosen_silently(tmp_path):
    values = np.stack([VALUES + n for n in range(12)])
    path = formats.WRITERS[".nii"](tmp_path / "echoes_1.nii", values, AFFINE, 2)
    for volume, part in zip(load_all(path), values, strict=True):
        same(volume, part, AFFINE, 2)
    same(mg.load(path, series=1), values[0], AFFINE, 2)
    for series, message in ((None, "12 images: 'echoes_1_1', .*medgpu convert"), (13, "no image"), ("echo", "several")):
        with pytest.raises(mg.MedGPUError, match=message):
            mg.load(path, series=series)


def test_a_vector_field_has_no_tr_and_is_saved_with_five_axes(tmp_path):
    image = nibabel.Nifti1Image(VALUES.T[..., None, :], AFFINE)
    image.header.set_intent("vector")
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(tmp_path / "a.nii")
    same(volume := load(tmp_path / "a.nii"), VALUES, AFFINE)
    mg.save(volume, tmp_path / "b.nii")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "b.nii").dataobj, image.dataobj)


@pytest.mark.parametrize(
    ("space", "signs"),
    [("RAS", (1, 1)), ("left-anterior-superior", (-1, 1)), ("LPS", (-1, -1)), ("right-anterior-superior", (1, 1))],
)
@pytest.mark.parametrize(("encoding", "frame_axis"), [("raw", 0), ("gzip", 3), ("bzip2", 2), ("ascii", 0)])
def test_nrrd_as_pynrrd_writes_it(tmp_path, space, signs, encoding, frame_axis):
    affine = np.diag([*signs, 1, 1]) @ AFFINE
    kinds = ["space"] * 3
    kinds.insert(frame_axis, "list")
    directions = np.insert(affine[:3, :3].T, frame_axis, np.nan, axis=0)
    header = {"space": space, "space directions": directions, "space origin": affine[:3, 3], "kinds": kinds}
    path = tmp_path / ("a.nrrd" if frame_axis else "a b.nhdr")
    nrrd.write(str(path), np.moveaxis(VALUES.T, 3, frame_axis).astype(">u2"), header | {"encoding": encoding})
    same(load(path), VALUES, AFFINE)


def test_nrrd_units_become_millimetres_and_seconds(tmp_path):
    fields = {"space units": '"cm" "cm" "cm"', "units": '"" "" "" "ms"'}
    same(
        load(formats.nrrd_file(tmp_path / "a.nrrd", VALUES, AFFINE, 800, **fields)),
        VALUES,
        np.diag([10, 10, 10, 1]) @ AFFINE,
        0.8,
    )


@pytest.mark.parametrize("names", ["LIST\né 1.raw\né 2.raw\né 3.raw", "é %d.raw 1 3 1"])
@pytest.mark.parametrize(
    ("kind", "skip"), [(".nhdr", "byte skip: -1\n"), (".nhdr", "line skip: 1\n"), (".mhd", "HeaderSize = 5\n")]
)
def test_voxels_may_be_spread_over_files_with_headers_of_their_own(tmp_path, kind, skip, names):
    path = formats.WRITERS[kind](tmp_path / f"a{kind}", VALUES, AFFINE, 2)
    *lines, last = path.read_text("utf-8").splitlines(keepends=True)
    path.write_text("".join(lines) + skip + last.replace("a.raw", names), "utf-8")
    for number, frame in enumerate(VALUES, 1):
        (tmp_path / f"é {number}.raw").write_bytes(b"junk\n" + frame.tobytes())
    same(load(path), VALUES, AFFINE, 2)


@pytest.mark.parametrize("kind", [".nhdr", ".mhd", ".head"])
@pytest.mark.parametrize(
    "edit",
    [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text, lambda text: text.replace("\n", " \n\n")],
)
def test_a_header_survives_a_text_editor(tmp_path, kind, edit):
    path = formats.WRITERS[kind](tmp_path / f"a{kind}", VALUES, AFFINE, 2)
    path.write_bytes(edit(path.read_text("utf-8")).encode())
    same(load(path), VALUES, AFFINE, 2)


def test_nrrd_gradients_follow_the_measurement_frame_and_their_lengths(tmp_path):
    fields = {
        "measurement frame": "(0,1,0) (0,0,1) (1,0,0)",  # its x is the space's y, which is posterior
        **{"DWMRI_b-value": "=1000", "DWMRI_gradient_0000": "=0 0 0"},
        **{"DWMRI_gradient_0001": "=1 0 0", "DWMRI_B-matrix_0002": "=0 0 0 0.25 0 0"},
    }
    gradients = load(formats.nrrd_file(tmp_path / "a.nrrd", VALUES, AFFINE, 0, **fields)).gradients
    np.testing.assert_allclose(gradients.bvals, [0, 1000, 250])
    np.testing.assert_allclose(gradients.bvecs, [[0, 0, 0], [0, -1, 0], [0, 0, 1]], atol=1e-12)
    volume = load(formats.nrrd_file(tmp_path / "b.nrrd", VALUES, AFFINE, 0, **fields, DWMRI_NEX_0002="=2"))
    assert volume.gradients is None and "do not fit" in volume.notes[0]


@given(affine=affines())
def test_gradients_survive_in_an_nrrd_header_alone(tmp_path_factory, affine):
    folder, gradients = tmp_path_factory.mktemp("dwi"), Gradients([0, 700, 2000], [[0, 0, 0], [1, 2, 3], [-1, 0, 1]])
    mg.save(mg.Volume(VALUES, affine, gradients=gradients), folder / "a.nrrd")
    found = load((folder / "a.nrrd").rename(folder / "b.nrrd")).gradients
    np.testing.assert_allclose(found.bvals, gradients.bvals)
    np.testing.assert_allclose(found.bvecs, gradients.bvecs @ fsl_to_scanner(affine).T, atol=1e-9)


@pytest.mark.parametrize(
    ("fields", "encode"),
    [
        ({"CompressedData": "True"}, lambda values: zlib.compress(values.tobytes())),
        ({"ElementByteOrderMSB": "True"}, lambda values: values.byteswap().tobytes()),
        ({"BinaryData": "False"}, lambda values: " ".join(map(str, values.ravel())).encode()),
    ],
)
def test_metaimage_encodings_and_channels(tmp_path, fields, encode):
    path = formats.metaimage(
        tmp_path / "a.mha",
        VALUES[0],
        AFFINE,
        0,
        encode(np.moveaxis(VALUES, 0, -1)),
        **fields,
        ElementNumberOfChannels=3,
    )
    same(load(path), VALUES, AFFINE)


@pytest.mark.parametrize(
    "name", ["minc1_4d", "minc1_1_scale", "minc1-no-att", "minc2_4d", "minc2-4d-d", "minc2-no-att"]
)
def test_minc_scaling_is_nibabels(name):
    image = nibabel.load(NIBABEL_DATA / f"{name}.mnc")
    same(load(image.get_filename()), image.get_fdata(), image.affine[:, [2, 1, 0, 3]], 1 if image.ndim == 4 else None)


@pytest.mark.parametrize(
    ("suffix", "pack"), [(".BRIK", bytes), (".BRIK.gz", gzip.compress), (".BRIK.bz2", bz2.compress)]
)
def test_afni_bricks_of_several_types_with_factors_and_timing_in_ms(tmp_path, suffix, pack):
    timing = {"TAXIS_NUMS": [3, 4, 77001], "TAXIS_OFFSETS": [0, 1000, 500, 1500]}
    bricks = {"BRICK_TYPES": [0, 1, 3], "BRICK_FLOAT_FACS": [0, 0.5, 0]}
    formats.afni(tmp_path / "a+orig.HEAD", VALUES, AFFINE, 2000, **timing, **bricks).with_suffix(".brik").unlink()
    content = b"".join(frame.astype(dtype).tobytes() for frame, dtype in zip(VALUES, ["u1", "<i2", "<f4"], strict=True))
    (tmp_path / f"a+orig{suffix}").write_bytes(pack(content))
    for name in ("a+orig.HEAD", f"a+orig{suffix}"):
        same(volume := load(tmp_path / name), VALUES * np.reshape([1, 0.5, 1], (3, 1, 1, 1)), AFFINE, 2)
        assert volume.slice_times == (0, 1, 0.5, 1.5)


def test_an_old_afni_header_gives_its_place_and_its_statistic(tmp_path):
    place = {"IJK_TO_DICOM_REAL": None, "ORIENT_SPECIFIC": [3, 5, 1], "DELTA": [2, -3, -4], "ORIGIN": [-10, 20, 30]}
    volume = load(formats.afni(tmp_path / "a.HEAD", VALUES[0], AFFINE, 0, **place, BRICK_STATAUX=[0, 3, 1, 24]))
    same(volume, VALUES[0], [[0, 0, 4, -30], [-2, 0, 0, 10], [0, -3, 0, 20], [0, 0, 0, 1]])  # A to P, S to I, L to R
    assert (volume.header.intent_code, volume.header.intent_parameters[0]) == (3, 24)


def par_with_numbered_slices(name, folder):
    """One of nibabel's headers, with voxels that give the place of their slice in the file."""
    path = Path(shutil.copy(NIBABEL_DATA / f"{name}.PAR", folder))
    with path.open() as file:
        _, rows = nibabel.parrec.parse_PAR_header(file)
    np.arange(len(rows), dtype="<u2").repeat(np.prod(rows["recon resolution"][0])).tofile(path.with_suffix(".REC"))
    return path


@pytest.mark.filterwarnings("ignore:multiple TRs")
@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("Phantom_EPI_3mm_cor_20APtrans_15RLrot_SENSE_15_1", [""]),
        ("T2_-interleaved", [""]),
        ("T1_dual_echo", ["_echo1", "_echo2"]),
        ("fieldmap", ["_magnitude", "_phase"]),
        ("DTI", ["", "_trace"]),
    ],
)
def test_par_files_are_split_into_their_images(tmp_path, name, endings):
    path = par_with_numbered_slices(name, tmp_path)
    volumes, image = load_all(path), nibabel.parrec.load(path, strict_sort="echo" in name)
    # The first one's patient is called Phantom.
    assert [volume.name for volume in volumes] == [name.removeprefix("Phantom_") + ending for ending in endings]
    frames = np.concatenate([volume.data.reshape(-1, *volume.grid_shape)[..., 0, 0] for volume in volumes])
    np.testing.assert_allclose(frames, np.atleast_2d(image.dataobj[0, 0].T), rtol=1e-6, atol=1e-3)
    np.testing.assert_allclose(volumes[0].affine, image.affine)


def test_a_par_diffusion_scan_has_its_gradients_without_the_trace(tmp_path):
    np.savetxt(tmp_path / "DTI.bval", [0] + [1000] * 6)  # as dcm2niix leaves them, for its own order
    np.savetxt(tmp_path / "DTI.bvec", np.ones((3, 7)))
    volume = load(par_with_numbered_slices("DTI", tmp_path))
    assert volume.gradients.bvals.tolist() == [1000] * 6 + [0] and "DTI_trace" in volume.notes[0]
    # The first row's (ap, fh, rl) is (-0.667, -0.667, -0.333).
    np.testing.assert_allclose(volume.gradients.bvecs[0], [1 / 3, 2 / 3, -2 / 3], atol=1e-3)


def test_par_values_stay_in_proportion_when_the_consoles_scale_varies(tmp_path):
    path = par_with_numbered_slices("phantom_EPI_asc_CLEAR_2_1", tmp_path)
    path.write_bytes(path.read_bytes().replace(b"4.28404e-003", b"8.56808e-003", 9))
    volume = load(path)
    np.testing.assert_allclose(volume.data.T, nibabel.parrec.load(path, scaling="fp").dataobj, rtol=1e-6)
    assert "floating-point values" in volume.notes[0]


@pytest.mark.parametrize("kind", [".mgz", ".mnc", ".head", ".nhdr", ".mha"])
def test_operators_take_every_format(tmp_path, kind):
    path = formats.WRITERS[kind](tmp_path / f"a{kind}", VALUES, AFFINE, 2)
    expected = mg.filters.smooth(mg.Volume(VALUES, AFFINE), 3, device="cpu")
    same(mg.filters.smooth(path, 3, device="cpu"), expected, AFFINE, 2)


@pytest.mark.parametrize(("kind", "output"), [(".mha", "b.mgz"), (".head", "b.NRRD"), (".mnc", "b.nii.gz")])
def test_a_command_reads_one_format_and_writes_another(tmp_path, kind, output):
    values = np.random.default_rng(0).integers(0, 99, (8, 9, 10), np.int16)
    path = formats.WRITERS[kind](tmp_path / f"a{kind}", values, AFFINE, 2)
    outcome = CliRunner().invoke(
        app, ["cluster", str(path), "-o", str(tmp_path / "found"), "-k", "2", "--device", "cpu"]
    )
    assert outcome.exit_code == 0, outcome.output
    mg.save(mg.load(tmp_path / "found", series="labels"), tmp_path / output)
    same(load(tmp_path / output), mg.cluster.kmeans(mg.Volume(values, AFFINE), 2, device="cpu")["labels"], AFFINE)
