"""Gradient tables as text."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_medgpu.gradients import Gradients
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.names import beside
from napari_medgpu.volume import Volume


def with_gradients(volume: Volume, path: Path) -> Volume:
    """Add the gradients in the files beside the image `path`."""
    bvals, bvecs = beside(path, ".bval"), beside(path, ".bvec")
    if not (bvals.exists() and bvecs.exists()):
        return volume
    return replace(volume, gradients=Gradients(np.loadtxt(bvals), np.loadtxt(bvecs).T))


def write_gradients(volume: Volume, path: Path, stage: Stage) -> None:
    """Write FSL's two files beside the image `path`."""
    if volume.gradients is not None:
        np.savetxt(stage(beside(path, ".bval")), volume.gradients.bvals[None], "%.10g")
        np.savetxt(stage(beside(path, ".bvec")), volume.gradients.bvecs.T, "%.10g")
