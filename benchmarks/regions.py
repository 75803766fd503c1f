"""Measuring a 4D run in 200 regions, beside nilearn's masker."""

from collections.abc import Iterator
from functools import partial

import nibabel
import numpy as np

import napari_medgpu as mg
from benchmarks.page import duration
from benchmarks.timing import Row, brain_mask, measure, noise, peer, seconds

_MNI_2_MM = np.array([[-2.0, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
_REGIONS = 200
_FRAMES = 300
_LABELLED_VOXELS = 132_000  # as many as Schaefer's cortex has at 2 mm


def parcels() -> np.ndarray:
    """A shell of cortex, cut into the cells about random voxels."""
    from scipy.spatial import KDTree

    shell = brain_mask(230_000) & ~brain_mask(230_000 - _LABELLED_VOXELS)
    voxels = np.argwhere(shell)
    labels = np.zeros(shell.shape, np.int16)
    labels[shell] = 1 + KDTree(np.random.default_rng(0).choice(voxels, _REGIONS, replace=False)).query(voxels)[1]
    return labels


def run(device: str, quick: bool) -> Iterator[Row]:
    """The operator has no GPU path, so `device` makes no difference."""
    labels = parcels()
    bold = noise((_FRAMES, *labels.shape))
    bold += 1000

    def ours() -> mg.Result:
        return mg.regions.measure(mg.Volume(bold, _MNI_2_MM, tr=2), mg.Volume(labels, _MNI_2_MM))

    row: Row = {"job": f"{len(bold)} frames at 2 mm, {_REGIONS} regions: mean, median and SD", **measure(ours, 3)}
    if (maskers := peer("nilearn.maskers")) is not None:
        image = nibabel.Nifti1Image(bold.T, _MNI_2_MM)
        atlas = nibabel.Nifti1Image(labels.T, _MNI_2_MM)

        def theirs(strategy: str) -> np.ndarray:
            masker = maskers.NiftiLabelsMasker(atlas, strategy=strategy, standardize=None, reports=False)
            return np.asarray(masker.fit_transform(image))

        means = ours().tables["regions"]["mean"].to_numpy().reshape(len(bold), -1)
        np.testing.assert_allclose(theirs("mean"), means, rtol=1e-6)
        mean, median, sd = (seconds(partial(theirs, name)) for name in ("mean", "median", "standard_deviation"))
        note = f"its median takes {duration(median)} and its SD {duration(sd)}"
        row |= {"peer": "nilearn, the mean alone", "peer_seconds": mean, "note": note}
    yield row
