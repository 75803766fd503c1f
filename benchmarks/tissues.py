"""Tissue classes of the MNI T1 with noise, scored against nilearn's tissue maps, beside DIPY's HMRF classifier."""

import numpy as np

import napari_medgpu as mg
from benchmarks.timing import Row, measure, peer, seconds

NOISE = 0.05  # Rician, as a share of the brightest voxel
BETAS = (0.1, 0.3)  # the strength of DIPY's prior: that of its tutorial, and a stronger one


def noisy_t1(step: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every `step`-th voxel of the brain's bounding box, with 0 outside the brain; and its grey and white matter."""
    from nilearn import datasets

    loaders = datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template
    t1, grey, white = (load(resolution=1).get_fdata().T for load in loaders)
    box = tuple(slice(max(0, indices.min() - 1), indices.max() + 2, step) for indices in np.nonzero(t1))
    real, imaginary = np.random.default_rng(0).normal(0, NOISE * t1.max(), (2, *t1[box].shape))
    return np.hypot(t1[box] + real, imaginary) * (t1[box] > 0), grey[box] > 0.5, white[box] > 0.5


def dice(labels: np.ndarray, grey: np.ndarray, white: np.ndarray) -> np.ndarray:
    pairs = (labels == 2, grey), (labels == 3, white)
    return np.array([2 * (found & true).sum() / (found.sum() + true.sum()) for found, true in pairs])


def run(device: str, quick: bool) -> list[Row]:
    step = 2 if quick else 1
    t1, *truth = noisy_t1(step)
    row: Row = {"job": f"`cluster.tissues`, the {step} mm MNI T1 with {NOISE:.0%} noise"}
    row |= measure(lambda: mg.cluster.tissues(t1, device=device), repeats=3)
    scores = dice(mg.cluster.tissues(t1, device=device)["labels"].data, *truth)
    note = "Dice of grey and white matter {:.3f} and {:.3f}".format(*scores)
    if dipy := peer("dipy.segment.tissue"):
        classifier, found = dipy.TissueClassifierHMRF(verbose=False), []
        times = [seconds(lambda b=beta: found.append(classifier.classify(t1, 3, b)[1])) for beta in BETAS]
        row |= {"peer": f"DIPY's HMRF, beta {BETAS[0]}, one core", "peer_seconds": times[0]}
        for beta, labels in zip(BETAS, found, strict=True):
            note += "; peer at beta {}: {:.3f} and {:.3f}".format(beta, *dice(labels, *truth))
    return [row | {"note": note}]
