from types import SimpleNamespace

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.dmri.solvers import levenberg


@pytest.fixture
def any_device(device, request, monkeypatch):
    """`device` for tests of many voxels: the emulation gets a thread a voxel, since its shuffles are slow."""
    if request.node.callspec.params["device"] == "emulated":
        monkeypatch.setattr(levenberg, "lanes_for", lambda measurements: 1)
    return device


@pytest.fixture(scope="session")
def two_shells(data):
    """A real scan's masked voxels as (voxels, measurements), in the order of the reference results."""
    scan, mask = mg.load(data("dmri/b1k_b2k/dwi.nii.gz")), mg.load(data("dmri/b1k_b2k/mask.nii.gz"))
    return SimpleNamespace(signals=np.asarray(scan.data).T[mask.data.T > 0], gradients=scan.gradients)
