"""A small run, and a scanner that writes it into a folder."""

import io
import json

import nibabel
import numpy as np

import napari_medgpu as mg

EVENTS, TR = "rest 10, task 10", 2.0
AFFINE = np.diag([3.0, 3, 4, 1])


def small_run(volumes=30, seed=0):
    """The task raises the signal of one corner by 3%."""
    data = np.random.default_rng(seed).normal(1000, 4, (volumes, 6, 10, 12))
    data[:, :3, :4, :4] += 30 * (np.maximum(np.arange(volumes) - 2, 0) % 10 >= 5)[:, None, None, None]
    return mg.Volume(data.astype(np.int16), AFFINE, tr=TR, name="run")


def nifti_bytes(frame, affine=AFFINE, tr=TR):
    image = nibabel.Nifti1Image(frame.T, affine)
    image.header["pixdim"][4] = tr
    file = io.BytesIO()
    image.to_stream(file)
    return file.getvalue()


def export(run, folder, indices=None, name="vol_{:04}.nii", first=1):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(run.n_frames) if indices is None else indices:
        (folder / name.format(index + first)).write_bytes(nifti_bytes(run.data[index], run.affine))


def t_of(run, indices=None):
    """From a session that is fed arrays."""
    indices = list(range(run.n_frames) if indices is None else indices)
    with mg.fmri.RealTimeSession(run.with_data(run.data[indices[0]]), EVENTS, motion=False, device="cpu") as session:
        for index in indices:
            session.add(run.data[index], index)
    return session.result()["t"].data


def log_of(output):
    path = output / "volumes.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
