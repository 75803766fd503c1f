"""Mapped files hold no descriptor."""

import numpy as np
import psutil
import pytest

import napari_medgpu as mg
from napari_medgpu.io import load


@pytest.mark.parametrize("suffix", [".nii", ".mif"])
def test_more_maps_than_files_may_be_open(tmp_path, suffix):
    resource = pytest.importorskip("resource", reason="needs a limit on open files")
    maps = np.random.default_rng(0).normal(size=(120, 3, 4, 5)).astype(np.float32)
    paths = [tmp_path / f"{number}{suffix}" for number in range(len(maps))]
    for values, path in zip(maps, paths, strict=True):
        mg.save(mg.Volume(values, np.eye(4)), path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        volumes = [load(path) for path in paths]
        result = mg.fmri.group_test(paths, n_permutations=20, device="cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal([volume.data for volume in volumes], maps)
    np.testing.assert_allclose(result["effect"].data, maps.mean(axis=0), atol=1e-5)
