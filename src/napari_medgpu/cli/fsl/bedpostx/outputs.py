"""The images that bedpostx writes, each as (frames, voxels) or (voxels,), from a fit in the frame of the bvecs."""

from collections.abc import Iterator

import numpy as np

from napari_medgpu.core.result import Result

_MEANS = {"d": "d", "d_std": "d_std", "s0": "S0", "f0": "f0", "ratio": "R"}
_LEAST_SHARE = 0.05


def images(result: Result, sticks: int, *, rician: bool) -> Iterator[tuple[str, np.ndarray]]:
    def values(name: str) -> np.ndarray:
        return result[name].data[..., 0, 0, :]

    for ours, theirs in _MEANS.items():
        if ours in result:
            yield f"mean_{theirs}samples", values(ours)
    if rician:
        sigma = values("sigma_samples")
        yield "mean_tausamples", np.divide(1, sigma**2, out=np.zeros_like(sigma), where=sigma > 0).mean(axis=0)
    yield "mean_fsumsamples", values("f_sum" if sticks > 1 else "f1")

    for n in range(1, sticks + 1):
        axis = "direction" if n == 1 else f"direction{n}"
        share = values(f"f{n}")
        dyad = values(axis)
        samples = values(f"{axis}_samples")
        for name, of_samples, of_dyad in zip(
            ("th", "ph"), _angles(samples[0::3], samples[1::3], samples[2::3]), _angles(*dyad), strict=True
        ):
            yield f"merged_{name}{n}samples", of_samples
            yield f"mean_{name}{n}samples", of_dyad
        yield f"merged_f{n}samples", values(f"f{n}_samples")
        yield f"mean_f{n}samples", share
        yield f"dyads{n}", dyad
        yield f"dyads{n}_dispersion", values(f"{axis}_dispersion")
        if n > 1:
            kept = dyad * (share >= _LEAST_SHARE)
            yield f"dyads{n}_thr{_LEAST_SHARE}", kept
            yield f"dyads{n}_thr{_LEAST_SHARE}_modf{n}", kept * share / np.maximum(values("f1"), np.float32(1e-30))


def _angles(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the z axis, and about it from the x axis, in radians."""
    return np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)
