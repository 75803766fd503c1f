"""A one-sample permutation test of a whole brain."""

import numpy as np
from threadpoolctl import threadpool_limits

import napari_medgpu as mg
from benchmarks.timing import Row, brain_mask, measure, noise, peer, seconds

SUBJECTS, VOXELS, PEER_SHUFFLES = 49, 230_000, 100


def run(device: str, quick: bool) -> list[Row]:
    shuffles = 1000 if quick else 10_000
    mask = brain_mask(VOXELS)
    maps = noise((SUBJECTS, *mask.shape))
    row: Row = {"job": f"`fmri.group_test`, {SUBJECTS} x {VOXELS:,}, {shuffles:,} flips"}
    row |= measure(lambda: mg.fmri.group_test(maps, mask=mask, n_permutations=shuffles, device=device))
    if nilearn := peer("nilearn.mass_univariate"):
        values = maps[:, mask]

        def peer_time(count: int) -> float:
            options = {"model_intercept": False, "two_sided_test": False, "n_perm": count, "random_state": 0}
            return seconds(lambda: nilearn.permuted_ols(np.ones((SUBJECTS, 1)), values, **options))

        with threadpool_limits(1):
            setup = min(peer_time(2), peer_time(2))
            row["peer_seconds"] = setup + (peer_time(PEER_SHUFFLES + 2) - setup) * shuffles / PEER_SHUFFLES
        row |= {"peer": "nilearn, one core", "note": f"peer scaled up from {PEER_SHUFFLES} flips"}
    return [row]
