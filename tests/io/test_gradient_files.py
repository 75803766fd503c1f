import os

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.io.metadata.gradient_files import read_gradients

BVALS, BVECS = "0 995.5 1000 2000\n", "0 1 0 0\n0 0 0.6 0\n0 0 0.8 -1\n"
EXPECTED = Gradients([0, 995.5, 1000, 2000], [[0, 0, 0], [1, 0, 0], [0, 0.6, 0.8], [0, 0, -1]])
SCAN = np.ones((4, 2, 2, 2), np.float32)


def written(folder, bvals=BVALS, bvecs=BVECS):
    paths = folder / "dwi.bval", folder / "dwi.bvec"
    for path, content in zip(paths, (bvals, bvecs), strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return paths


def transposed(text):
    return "\n".join(" ".join(row) for row in zip(*map(str.split, text.splitlines()), strict=True))


def assert_equal(gradients, expected):
    np.testing.assert_allclose(gradients.bvals, expected.bvals)
    np.testing.assert_allclose(gradients.bvecs, expected.bvecs, atol=1e-9)


FORMS = {
    "transposed": transposed,
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "tabs": lambda text: text.replace(" ", "\t").replace("\n", "\t\n"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n;;\n,,,\n"),
    "headings": lambda text: "# from the scanner\nGradients of subject 1\n" + text,
    "decimal commas": lambda text: text.replace(".", ","),
    "decimal commas in columns": lambda text: transposed(text).replace(".", ","),
    "semicolons": lambda text: text.replace(".", ",").replace(" ", ";"),
    "quotes": lambda text: "\n".join('"' + line.replace(" ", '","') + '"' for line in text.splitlines()),
    "typeset minus": lambda text: text.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_are_read_as_people_have_them(tmp_path, form):
    assert_equal(read_gradients(*written(tmp_path, FORMS[form](BVALS), FORMS[form](BVECS))), EXPECTED)


def test_three_by_three_is_in_fsl_layout(tmp_path):
    gradients = read_gradients(*written(tmp_path, "0 1000 1000", "0 1 0\n0 0 1\n0 0 0"))
    assert gradients.bvecs.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("bvals", "bvecs", "message"),
    [
        ("0 1,000 1,000 2,000", BVECS, r"Line 1 of .*dwi\.bval has 1,000, which could be 1000 or 1\.000"),
        ("0\n1,000\n1,000\n2,000", BVECS, r"Line 2 of .*dwi\.bval has 1,000, which could be"),
        ("0 1000 1OOO 2000", BVECS, "'1OOO', which is no number"),
        (BVALS, "0 1 0 0\n\n0 0 0.6\n0 0 0.8 -1", "Line 3 .* has 3 numbers, but line 1 has 4"),
        (BVALS, "n/a 1 0 0\n0 0 0.6 0\n0 0 0.8 -1", "Line 1 .* 'n/a', which is no number"),
        ("", BVECS, "holds no numbers"),
        (b"\x1f\x8b\x08" + bytes(9), BVECS, "no small table of text"),
        (BVECS, BVALS, "b-values must be one row or one column"),
        ("0 1000 1000 1000 1000", BVECS, "5 b-values but 4 vectors"),
    ],
)
def test_a_faulty_file_is_named_and_the_image_still_opens(tmp_path, bvals, bvecs, message):
    mg.save(SCAN, tmp_path / "dwi.nii")
    with pytest.raises(mg.MedGPUError, match=message) as refusal:
        read_gradients(*written(tmp_path, bvals, bvecs))
    volume = mg.load(tmp_path / "dwi.nii")
    assert volume.gradients is None and str(refusal.value).replace(f"{tmp_path}{os.sep}", "") in volume.notes[0]


def test_a_table_of_another_length_or_half_a_pair_becomes_a_note(tmp_path):
    mg.save(SCAN[:3], tmp_path / "dwi.nii")
    _, bvecs = written(tmp_path)
    volume = mg.load(tmp_path / "dwi.nii")
    assert volume.gradients is None and "4 entries, but dwi has 3 volumes" in volume.notes[0]
    bvecs.unlink()
    assert "dwi.bvec" in mg.load(tmp_path / "dwi.nii").notes[0]


def test_saving_keeps_the_table_with_the_lengths_of_its_vectors(tmp_path):
    bvecs = EXPECTED.bvecs.T * (1, 0.5, 1, 1)
    mg.save(mg.Volume(SCAN, gradients=Gradients(EXPECTED.bvals, bvecs)), tmp_path / "dwi.nii.gz")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "dwi.bvec"), bvecs)
    assert_equal(mg.load(tmp_path / "dwi.nii.gz").gradients, EXPECTED)


def test_saving_never_gives_a_scan_the_wrong_gradients(tmp_path):
    mg.save(mg.Volume(SCAN, gradients=EXPECTED), tmp_path / "dwi.nii")
    with pytest.raises(mg.MedGPUError, match="would be taken for the gradients"):
        mg.save(2 * SCAN, tmp_path / "dwi.nii")
    with pytest.raises(mg.MedGPUError, match="4 entries, but image has 2 volumes"):
        mg.save(mg.Volume(SCAN[:2], gradients=EXPECTED), tmp_path / "dwi.nii")
    np.testing.assert_array_equal(mg.load(tmp_path / "dwi.nii").data, SCAN)


@pytest.mark.parametrize("name", ["dipy_small_101D", "dipy_small_64D", "dmipy_hcp", "ds004737_dsi"])
def test_real_tables(data, name):
    paths = data(f"dmri/tables/{name}.bval"), data(f"dmri/tables/{name}.bvec")
    bvals, bvecs = map(np.loadtxt, paths)
    gradients = read_gradients(*paths)
    np.testing.assert_array_equal(gradients.bvals, bvals)
    np.testing.assert_allclose(gradients.bvecs, np.nan_to_num(bvecs if len(bvecs) > 3 else bvecs.T), atol=1e-4)


def test_mrtrixs_table_gives_the_axes_that_fsls_files_give_for_either_handedness(data, tmp_path):
    scan, table = mg.load(data("dmri/wholebrain/2axis.nii.gz")), data("dmri/wholebrain/2axis_world.b")
    for sign in (1, -1):
        affine = scan.affine @ np.diag([sign, 1, 1, 1])
        volume = mg.Volume(scan.data[:, 15:18], affine, gradients=scan.gradients)
        options = {"gradient_check": "skip"}  # a mirrored head has the wrong table
        fsl, mrtrix = (mg.dmri.fit(volume, "tensor", gradients=given, **options) for given in (None, table))
        cosines = np.abs((fsl["direction"].data * mrtrix["direction"].data).sum(axis=0))[fsl["fa"].data > 0.3]
        assert np.median(cosines) > 1 - 1e-5
        mg.save(mg.Volume(volume.data, affine, gradients=mg.dmri.read_gradients(table)), tmp_path / "dwi.nii")
        np.testing.assert_allclose(mg.load(tmp_path / "dwi.nii").gradients.bvecs, scan.gradients.bvecs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "fsl_pair"),
    [("dmipy_hcp_stejskaltanner.scheme", "tables/dmipy_hcp"), ("mdt_b1k_b2k.prtcl", "b1k_b2k/dwi")],
)
def test_real_schemes_hold_what_their_fsl_files_hold(data, name, fsl_pair):
    table = mg.dmri.read_gradients(data(f"dmri/tables/{name}"))
    fsl = mg.dmri.read_gradients(*(data(f"dmri/{fsl_pair}.{suffix}") for suffix in ("bval", "bvec")))
    weighted = fsl.bvals > 100
    np.testing.assert_allclose(table.bvals[weighted], fsl.bvals[weighted], rtol=0.01)
    np.testing.assert_allclose(table.bvecs[weighted], fsl.bvecs[weighted], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"), [("dipy_gtab_3shell.txt", "lengths encode b"), ("hcph_multishell.txt", "in which axes")]
)
def test_real_tables_that_do_not_state_their_convention_are_refused(data, name, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.dmri.read_gradients(data(f"dmri/tables/{name}"))


@pytest.mark.parametrize(
    ("name", "text", "frame"),
    [
        ("a.b", "# command_history: mrinfo\n0 0 0 0\n0 0.6 0.8 1000\n", "scanner"),
        ("a.b", "0 0 0 0\n0 0.3 0.4 4000\n", "scanner"),
        ("a.b", "0 0 0 0\n0 0.6042 0.8056 986.146\n", "scanner"),
        ("a.b", "0 0 0 0\n0 0.6024 0.8032 1000\n", "scanner"),
        ("a.scheme", "# made by hand\nVERSION: BVECTOR\n0 0 0 0\n0 0.6 0.8 1e9\n", "fsl"),
        ("a.txt", "VERSION: BVECTOR\r0 0 0 0\r0 0.6 0.8 1000\r", "fsl"),
        ("a.scheme", "VERSION: 1\n0 0 0 0 0 0 0.1\n0 0.6 0.8 0.0227423 0.04 0.03 0.1\n", "fsl"),
        ("a.prtcl", "#b,gx,gy,gz\n0 0 0 0\n1e9 0 0.6 0.8\n", "fsl"),
    ],
)
def test_one_file_can_hold_the_whole_table(tmp_path, name, text, frame):
    (tmp_path / name).write_text(text)
    table = mg.dmri.read_gradients(tmp_path / name)
    np.testing.assert_allclose(table.bvals, [0, 1000], rtol=1e-4)
    np.testing.assert_allclose(table.bvecs, [[0, 0, 0], [0, 0.6, 0.8]])
    assert table.frame == frame


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.b", "0 0 0\n1 0 0\n", "must have x y z b"),
        ("a.b", "0 0 0 0\n1 0 0\n", "Line 2"),
        ("a.scheme", "VERSION: TRSE\n0 0 0 0\n", "version is TRSE"),
        ("a.scheme", "VERSION: 1\n1 0 0 0.02 0.01 0.04 0.1\n", "Delta before delta"),
        ("a.bval", "0 1000 1000 1000 1000\n", "both the .bval and the .bvec"),
    ],
)
def test_a_faulty_whole_table_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(mg.MedGPUError, match=message):
        mg.dmri.read_gradients(tmp_path / name)


def test_dipys_table_is_taken_unless_its_encoding_is_not_linear():
    gradient_table = pytest.importorskip("dipy.core.gradients").gradient_table
    bvals, bvecs = np.repeat([0, 1000], [1, 12]), np.random.default_rng(0).normal(size=(13, 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    scan = np.exp(-bvals * (bvecs**2 @ [1.7e-3, 3e-4, 3e-4])).reshape(-1, 1, 1, 1)
    result = mg.dmri.fit(scan, "tensor", gradients=gradient_table(bvals, bvecs=bvecs, btens="LTE"))
    assert result["ad"].data.item() == pytest.approx(1.7e-3, rel=1e-4)
    with pytest.raises(mg.MedGPUError, match="planar or spherical"):
        mg.dmri.fit(scan, "tensor", gradients=gradient_table(bvals, bvecs=bvecs, btens="PTE"))
