"""Times the microstructure models, from the user's array to the user's result."""

from collections.abc import Callable
from functools import partial

import numpy as np

import napari_medgpu as mg
from benchmarks.diffusion import protocol, simulate
from benchmarks.timing import Row, brain_mask, measure, on_all_cores, peer, side_by_side

_PEER_VOXELS = 200
_CPU_POSTERIORS = 500
_SHELLS = {0: 6, 500: 9, 1000: 15, 2000: 18, 3000: 18, 4500: 18, 6000: 21}  # 105 volumes


def run(device: str, quick: bool) -> list[Row]:
    voxels = 20_000 if quick else 230_000
    mask = brain_mask(voxels)
    size = f"{voxels:,} x 105"
    two_shells = protocol(105)
    signals = simulate(two_shells, voxels)[0]
    fit = _fit_of(signals, two_shells, mask, device)
    water: Row = {"job": f"`dmri.fit` free water by least squares, {size}"} | measure(
        partial(fit, "free-water", noise="gaussian"), 3
    )
    if peer("dipy.reconst.fwdti"):
        time = _dipy_seconds(np.ascontiguousarray(signals[:, :_PEER_VOXELS].T), two_shells)
        water |= {"peer": on_all_cores("DIPY"), "peer_seconds": time * voxels / _PEER_VOXELS}
        water["note"] = f"peer scaled up from {_PEER_VOXELS} voxels a core"

    six_shells = _six_shells()
    fit_six = _fit_of(simulate(six_shells, voxels)[0], six_shells, mask, device)
    jobs = {
        f"free water with Rician noise, the default, {size}": partial(fit, "free-water"),
        f"SMT, {size}": partial(fit, "smt"),
        f"SANDI by least squares, {size}": partial(fit_six, "sandi", search="lm"),
        f"Standard Model by least squares, {size}": partial(fit_six, "standard", search="lm", force=True),
    }
    if not fit("smt").device.startswith("cuda"):  # a whole brain takes a CPU minutes
        mask = mask & (np.cumsum(mask).reshape(mask.shape) <= _CPU_POSTERIORS)
    jobs[f"SANDI's posterior, the default, {mask.sum():,} x 105"] = partial(fit_six, "sandi", mask=mask)
    jobs[f"Standard Model's posterior, the default, {mask.sum():,} x 105"] = partial(fit, "standard", mask=mask)
    return [water, *({"job": f"`dmri.fit` {name}"} | measure(job, 3) for name, job in jobs.items())]


def _fit_of(
    signals: np.ndarray, gradients: mg.dmri.Gradients, mask: np.ndarray, device: str
) -> Callable[..., mg.Result]:
    scan = np.zeros((len(gradients), *mask.shape), np.float32)
    scan[:, mask] = signals
    return partial(mg.dmri.fit, scan, gradients=gradients, mask=mask, device=device)


def _six_shells() -> mg.dmri.Gradients:
    vectors = []
    for count in _SHELLS.values():
        z = (np.arange(count) + 0.5) / count
        azimuth = np.arange(count) * np.pi * (3 - np.sqrt(5))
        vectors.append(np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z]))
    bvals = np.repeat(list(_SHELLS), list(_SHELLS.values()))
    return mg.dmri.Gradients(bvals, np.vstack(vectors), big_delta=0.022, small_delta=0.012)


def _dipy_seconds(signals: np.ndarray, gradients: mg.dmri.Gradients) -> float:
    from dipy.core.gradients import gradient_table
    from dipy.reconst.fwdti import FreeWaterTensorModel

    model = FreeWaterTensorModel(gradient_table(gradients.bvals, bvecs=gradients.bvecs))
    return side_by_side(lambda: model.fit(signals))
