"""Clustering with its defaults, through saved files and the commands, from a known truth."""

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.cli import main

AFFINE = np.diag([3.0, 3.0, 3.0, 1.0])
_, Y, X = np.indices((6, 20, 20))
HEAD = (Y - 9.5) ** 2 + (X - 9.5) ** 2 < 64


def medgpu(*words):
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "--device", "cpu"])


def test_images_that_were_smoothed_in_different_masks_are_clustered_where_both_have_data(tmp_path):
    masks = HEAD, HEAD & (Y < 14)
    for name, mask in zip("ab", masks, strict=True):
        image = np.random.default_rng(ord(name)).normal(100 + 30 * (X < 10), 2)
        mg.save(mg.filters.smooth(mg.Volume(image, AFFINE), 2, mask=mask, device="cpu"), tmp_path / f"{name}.nii.gz")
    medgpu("cluster", tmp_path / "a.nii.gz", tmp_path / "b.nii.gz", "-k", 2, "-o", tmp_path / "out")
    labels = mg.load(tmp_path / "out/labels.nii.gz")
    np.testing.assert_array_equal(labels.data, masks[1] * (1 + (X < 10)))
    np.testing.assert_array_equal(labels.covered, masks[1])


def test_a_compressed_run_is_parcellated_in_its_mask_and_without_its_drift(tmp_path):
    random = np.random.default_rng(0)
    drift = np.linspace(-10, 10, 60)[:, None, None, None] * np.where(Y < 10, 1, -1)
    data = 20 + HEAD * (1000 + drift + np.where(X < 10, *random.normal(0, 3, (2, 60, 1, 1, 1))))
    mg.save(mg.Volume(data + random.normal(size=data.shape), AFFINE, tr=2), tmp_path / "bold.nii.gz")
    mg.save(mg.Volume(HEAD.astype(np.uint8), AFFINE), tmp_path / "mask.nii.gz")
    compress = "--method", "compress", "-k", 4, "--mask", tmp_path / "mask.nii.gz"
    medgpu("cluster", tmp_path / "bold.nii.gz", *compress, "-o", tmp_path / "small")
    medgpu("cluster", tmp_path / "small/reconstruction.nii.gz", "--method", "parcels", "-k", 2, "-o", tmp_path / "out")
    labels = mg.load(tmp_path / "out/labels.nii.gz")
    np.testing.assert_array_equal(labels.data > 0, HEAD)
    np.testing.assert_array_equal(labels.data == labels.data[0, 6, 6], HEAD & (X < 10))
    assert labels.known.steps("denoised")[0].by == "cluster.compress"
