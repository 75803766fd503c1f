"""An atlas of two halves on the grid of the usual inputs, with its names."""

from pathlib import Path

import numpy as np

import napari_medgpu as mg


def write_inputs():
    brain = mg.load("brain.nii.gz")
    labels = (brain.data * np.repeat([2, 1], 8)[:, None]).astype(np.uint8)
    mg.save(brain.with_data(labels), "atlas.nii.gz")
    Path("atlas.tsv").write_text("index\tname\n1\tfront\n2\tback\n")
