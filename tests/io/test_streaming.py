"""Files that are mapped rather than read. The sizes from which that happens are lowered, so the files are tiny."""

import shutil
import time
from types import SimpleNamespace

import nibabel
import numpy as np
import psutil
import pytest

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.io import streaming
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.streaming import streamed

AFFINE = np.diag([2.0, 3.0, 4.0, 1.0])


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_IN_MEMORY", 100)


def write_scan(path, dtype="f4", endianness="<", shape=(9, 8, 7, 6)):
    """nibabel scales the floats to store them as integers. Returns the values as it reads them, in our order."""
    header = nibabel.Nifti1Header(endianness=endianness)
    header.set_data_dtype(dtype)
    nibabel.Nifti1Image(np.random.default_rng(0).normal(100, 5, shape), AFFINE, header).to_filename(path)
    return nibabel.load(path).get_fdata().T


@pytest.mark.parametrize("output", ["out.nii", "out.nii.gz", "new/out.hdr"])
@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz"])
@pytest.mark.parametrize(("dtype", "endianness"), [("f4", "<"), ("i2", "<"), ("f8", ">")])
def test_a_scan_goes_from_file_to_file_through_maps(tmp_path, name, output, dtype, endianness):
    values = write_scan(tmp_path / name, dtype, endianness)
    with streamed(tmp_path / name, tmp_path / output) as stream:
        assert isinstance(stream.volume.data, np.memmap) and isinstance(stream.out, np.memmap)
        stream.out[...] = 2 * stream.volume.data
        stream.save(stream.volume.with_data(stream.out))
        assert not (tmp_path / output).exists()
    written = nibabel.load(tmp_path / output)
    np.testing.assert_allclose(written.get_fdata().T, 2 * values, rtol=1e-6)
    np.testing.assert_array_equal(written.affine, AFFINE)
    assert not list(tmp_path.rglob(".medgpu*"))


@pytest.mark.parametrize("output", ["out.nii", "out.nii.gz"])
@pytest.mark.parametrize("fault", ["interrupted", "full", "truncated"])
def test_a_failure_leaves_the_old_output_and_nothing_else(tmp_path, monkeypatch, output, fault):
    source = tmp_path / "in.nii.gz"
    write_scan(source)
    (tmp_path / output).write_bytes(b"old")
    if fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    if fault == "truncated":
        source.write_bytes(source.read_bytes()[:-100])
    message = {"interrupted": None, "full": "no room for 12.1 kB", "truncated": "truncated"}[fault]
    expected = pytest.raises(mg.MedGPUError if message else KeyboardInterrupt, match=message)
    with expected, streamed(source, tmp_path / output) as stream:
        stream.out[0] = 1
        raise KeyboardInterrupt
    assert {path.name for path in tmp_path.iterdir()} == {source.name, output}
    assert (tmp_path / output).read_bytes() == b"old"


@pytest.mark.parametrize("output", ["out.nii", "out.nii.gz"])
def test_the_command_streams_to_the_result_that_the_library_gives(tmp_path, monkeypatch, real_device, output):
    write_scan(tmp_path / "in.nii.gz", "i2", shape=(90, 80, 3, 2))
    expected = mg.denoise.adaptive(tmp_path / "in.nii.gz", device=real_device).data
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "3MB")
    with pytest.raises(SystemExit, match="0"):
        main(["denoise", str(tmp_path / "in.nii.gz"), str(tmp_path / output), "--device", real_device])
    np.testing.assert_allclose(nibabel.load(tmp_path / output).get_fdata().T, expected, atol=1e-3)
    assert [step.action for step in mg.load(tmp_path / output).history] == ["denoised"]


def test_handing_pages_back_changes_no_value(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_RELEASE_SECONDS", 1e-4)
    values = write_scan(tmp_path / "in.nii", shape=(64, 64, 20))
    with streamed(tmp_path / "in.nii", tmp_path / "out.nii") as stream:
        for _ in range(20):
            stream.out[...] += stream.volume.data
            time.sleep(0.001)
        stream.save(stream.volume.with_data(stream.out))
    np.testing.assert_allclose(mg.load(tmp_path / "out.nii").data, 20 * values, rtol=1e-5)


@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 7), (9, 8, 7, 6), (9, 8, 7, 1), (9, 8, 7, 1, 3)])
def test_scaled_values_that_would_crowd_the_memory_are_converted_as_they_are_read(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(voxels, "_MOST_CONVERTED", 0)
    monkeypatch.setattr(voxels, "CHUNK_BYTES", 600)
    values = write_scan(tmp_path / "in.nii", "i2", shape=shape).squeeze()
    data = mg.load(tmp_path / "in.nii").data
    assert type(data).__module__.startswith("dask") and data.dtype == np.float32
    np.testing.assert_allclose(np.asarray(data[1:, 2:5]), values[1:, 2:5], rtol=1e-6)


def test_a_plain_file_larger_than_the_memory_opens(tmp_path):
    frames = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**30
    header = nibabel.Nifti1Header()
    header.set_data_shape((1024, 1024, 256, frames))
    header.set_data_offset(352)
    with (tmp_path / "vast.nii").open("wb") as file:
        file.write(header.binaryblock)
        file.truncate(1 << 24)
        if getattr((tmp_path / "vast.nii").stat(), "st_blocks", 1 << 24) > 1024:
            pytest.skip("needs a file system with sparse files")
        file.seek(352 + frames * 2**30 - 4)
        file.write(np.float32(7).tobytes())
    assert mg.load(tmp_path / "vast.nii").data[-1, -1, -1, -2:].tolist() == [0, 7]
    (tmp_path / "vast.nii").unlink()
