"""ECAT 7, against nibabel and files whose truth is known."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import ecat
from support.formats import PATIENT, VALUES

import napari_medgpu as mg
from napari_medgpu.io import load


def write(path, durations=(10, 20, 60), bed=0, next_list=2, **changes):
    """The frames are stored last first, and each has its own scale."""
    main = np.zeros((), ecat.hdr_dtype.newbyteorder(">"))
    fields = {"magic_number": "MATRIX72v", "sw_version": 72, "file_type": 7, "patient_orientation": 3}
    for name, value in (fields | {"ecat_calibration_factor": 10, "patient_name": PATIENT} | changes).items():
        main[name] = value
    listed = np.zeros((32, 4), ">i4")
    listed[0] = 28, next_list, 0, 3
    blocks = []
    for place, frame in enumerate((2, 1, 0)):
        listed[place + 1] = 0x1010001 + frame + (bed * frame << 12), 3 + 2 * place, 4 + 2 * place, 1
        about = np.zeros((), ecat.subhdr_dtype.newbyteorder(">"))
        about["data_type"], about["scale_factor"] = 6, frame + 1
        about["z_dimension"], about["y_dimension"], about["x_dimension"] = VALUES.shape[1:]
        about["x_pixel_size"], about["y_pixel_size"], about["z_pixel_size"] = 0.2, 0.2, 0.3
        about["frame_start_time"], about["frame_duration"] = 1000 * sum(durations[:frame]), 1000 * durations[frame]
        blocks += [about, VALUES[frame].astype(">i2")]
    path.write_bytes(b"".join(block.tobytes().ljust(512, b"\0")[:512] for block in (main, listed, *blocks)))
    return path


def test_a_scanners_file_is_read_as_nibabel_reads_it():
    image = ecat.load(Path(nibabel.__file__).parent / "tests" / "data" / "tinypet.v")
    volume = load(image.get_filename())
    np.testing.assert_allclose(volume.data.T, image.get_fdata()[..., 0], rtol=1e-6)
    np.testing.assert_allclose(volume.affine, image.affine)
    assert "left and right are a guess" in volume.notes[0]


@pytest.mark.parametrize(("durations", "tr"), [((10, 20, 60), None), ((10, 10, 60), None), ((5, 5, 5), 5)])
def test_frames_are_ordered_scaled_and_timed(tmp_path, durations, tr):
    volume = load(write(tmp_path / "Quixote_fdg.v", durations))
    expected = 10 * VALUES * np.reshape([1, 2, 3], (3, 1, 1, 1))
    np.testing.assert_allclose(volume.data, expected[:, ::-1, ::-1, ::-1])  # stored from the right, front and top
    np.testing.assert_allclose(np.diag(volume.affine), [2, 2, 3, 1], rtol=1e-6)
    assert (volume.name, volume.tr, volume.notes) == ("fdg", tr, ())
    assert volume.header.acquisition["FrameDuration"] == list(durations)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"file_type": 11}, "sinogram"), ({"magic_number": ""}, "not an ECAT 7"), ({"bed": 1}, "bed positions")],
)
def test_what_is_not_one_image_is_refused(tmp_path, changes, message):
    with pytest.raises(mg.MedGPUError, match=message):
        load(write(tmp_path / "a.v", **changes))


def test_a_truncated_file_and_a_list_that_leads_to_itself_are_refused(tmp_path):
    content = write(path := tmp_path / "a.v", next_list=9).read_bytes()
    path.write_bytes(content + content[512:1024])
    with pytest.raises(mg.MedGPUError, match="damaged"):
        load(path)
    path.write_bytes(write(path).read_bytes()[:-400])
    with pytest.raises(mg.MedGPUError, match="truncated"):
        load(path)


@given(at=st.integers(0, 1100), junk=st.binary(min_size=1, max_size=6))
def test_any_damaged_bytes_give_an_image_or_a_message(tmp_path_factory, at, junk):
    content = write(path := tmp_path_factory.mktemp("damage") / "bad.v").read_bytes()
    path.write_bytes(content[:at] + junk + content[at + len(junk) :])
    try:
        assert load(path).data.size <= VALUES.size
    except mg.MedGPUError as error:
        assert "bad" in str(error)
