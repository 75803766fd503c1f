"""Times `dmri.fit`, from the user's array to the user's result, on a simulated two-shell brain scan."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import napari_medgpu as mg
from benchmarks.timing import Row, brain_mask, measure, on_all_cores, peer, seconds, side_by_side
from napari_medgpu.compute import thread_count

_TISSUES = 4096  # distinct truths; every voxel has noise of its own
_SPHERE_POINTS = 2000
_S0, _SNR = 1000, 25
_PEER_VOXELS = 5000  # for each core
_AMICO_MAPS = "MAPs", "DIRs", "RMSE"
_CPU_CHAINS = 500


def run(device: str, quick: bool) -> list[Row]:
    voxels = 20_000 if quick else 230_000
    gradients, mask = protocol(102), brain_mask(voxels)
    signals, true_ndi = simulate(gradients, voxels)
    scan = np.zeros((len(gradients), *mask.shape), np.float32)
    scan[:, mask] = signals
    fit = partial(mg.dmri.fit, scan, gradients=gradients, mask=mask, device=device)

    # The peers fit every shell by least squares, so the rows beside them do.
    tensor: Row = {"job": f"`dmri.fit` tensor of all shells, {voxels:,} x {len(gradients)}"} | measure(
        lambda: fit("tensor", shells="all")
    )
    least_squares = partial(fit, "noddi", noise="gaussian")
    noddi: Row = {"job": f"`dmri.fit` NODDI by least squares, {voxels:,} x {len(gradients)}"} | measure(least_squares)
    error = np.median(np.abs(least_squares()["ndi"].data[mask] - true_ndi))
    noddi["note"] = f"median NDI error {error:.3f} at SNR {_SNR}"
    some = np.ascontiguousarray(signals[:, : _PEER_VOXELS * thread_count()].T)
    with threadpool_limits(1):
        if peer("dipy.reconst.dti"):
            time = _dipy_seconds(some[:_PEER_VOXELS], gradients)
            tensor |= {"peer": on_all_cores("DIPY"), "peer_seconds": time * voxels / _PEER_VOXELS}
            tensor["note"] = f"peer scaled up from {_PEER_VOXELS:,} voxels a core"
        if peer("amico"):
            time, peer_ndi, peer_residuals = _amico(some, gradients)
            noddi |= {"peer": on_all_cores("AMICO"), "peer_seconds": time * voxels / len(some)}
            peer_error = np.median(np.abs(peer_ndi - true_ndi[: len(some)]))
            ours = least_squares()["residual"].data[mask][: len(some)]
            against = ", ".join(
                f"{np.median(ours / theirs):.3f} times that of {what} (lower in {np.mean(ours < theirs):.0%})"
                for what, theirs in peer_residuals.items()
            )
            noddi["note"] = (
                f"{noddi['note']} (peer: {peer_error:.3f}); the median residual is {against}; "
                f"peer scaled up from {len(some):,} voxels"
            )
    return [tensor, noddi, *_other_models(fit, f"{voxels:,} x {len(gradients)}", mask)]


def _other_models(fit: Callable[..., mg.Result], size: str, mask: np.ndarray) -> list[Row]:
    jobs = {
        "kurtosis by least squares": partial(fit, "kurtosis", noise="gaussian"),
        "kurtosis with Rician noise and the penalty": partial(fit, "kurtosis", noise="rician"),
        "NODDI with Rician noise, the default": partial(fit, "noddi"),
        "NODDI-Bingham": partial(fit, "noddi-bingham"),
        "ball and 2 sticks with gamma": partial(fit, "ball-sticks", gamma=True),
    }
    rows: list[Row] = [{"job": f"`dmri.fit` {name}, {size}"} | measure(job) for name, job in jobs.items()]
    if not fit("tensor").device.startswith("cuda"):  # a whole brain takes a CPU many minutes
        mask = mask & (np.cumsum(mask).reshape(mask.shape) <= _CPU_CHAINS)
        size = f"{np.count_nonzero(mask):,} x {size.partition(' x ')[2]}"
    sample = partial(fit, "ball-sticks", gamma=True, sampler="mcmc", mask=mask)
    return [*rows, {"job": f"`dmri.fit` the same by MCMC, 1,000 + 1,250 sweeps, {size}"} | measure(sample)]


def _hemisphere(count: int) -> np.ndarray:
    """Evenly spread axes, on a Fibonacci spiral."""
    z, azimuth = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z])


def protocol(measurements: int) -> mg.dmri.Gradients:
    """One volume in 17 at b = 0, and of the rest a third at b = 1000 and two thirds at 2000."""
    references = max(1, measurements // 17)
    low = (measurements - references) // 3
    counts = [references, low, measurements - references - low]
    bvecs = np.vstack([np.zeros((references, 3)), *map(_hemisphere, counts[1:])])
    return mg.dmri.Gradients(np.repeat([0, 1000, 2000], counts), bvecs)


def _noddi(
    gradients: mg.dmri.Gradients, ndi: np.ndarray, odi: np.ndarray, fiso: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """(voxels, measurements), by a sum over the sphere. The fractions are columns."""
    points = _hemisphere(_SPHERE_POINTS)
    watson = np.exp((axes @ points.T) ** 2 / np.tan(np.pi / 2 * odi))
    watson /= watson.sum(axis=1, keepdims=True)
    along, squares = gradients.bvals * 1.7e-3, (points @ gradients.bvecs.T) ** 2
    inside, outside = watson @ np.exp(-along * squares), np.exp(-along * (1 - ndi + ndi * (watson @ squares)))
    return (1 - fiso) * (ndi * inside + (1 - ndi) * outside) + fiso * np.exp(-gradients.bvals * 3e-3)


def simulate(gradients: mg.dmri.Gradients, voxels: int) -> tuple[np.ndarray, np.ndarray]:
    """(measurements, voxels) with Rician noise, from white matter to fluid, and each voxel's true NDI."""
    rng = np.random.default_rng(0)
    ndi, odi, free = rng.uniform((0.2, 0.05, 0), (0.8, 0.7, 1), (_TISSUES, 3)).T[:, :, None]
    fiso = free**4  # little free water in most voxels, and nearly all in a few
    axes = rng.normal(size=(_TISSUES, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    clean = _noddi(gradients, ndi, odi, fiso, axes)
    chosen = rng.integers(_TISSUES, size=voxels)
    real, imaginary = rng.standard_normal((2, len(gradients), voxels), np.float32) / _SNR
    return _S0 * np.hypot(clean.T.astype(np.float32)[:, chosen] + real, imaginary), ndi[chosen, 0]


def _dipy_seconds(signals: np.ndarray, gradients: mg.dmri.Gradients) -> float:
    from dipy.core.gradients import gradient_table
    from dipy.reconst.dti import TensorModel

    model = TensorModel(gradient_table(gradients.bvals, bvecs=gradients.bvecs), fit_method="WLS")
    return side_by_side(partial(model.fit, signals))


def _amico(signals: np.ndarray, gradients: mg.dmri.Gradients) -> tuple[float, np.ndarray, dict[str, np.ndarray]]:
    """The time of the fit alone, without reading the scan or building the dictionary; NDI; and residuals."""
    import amico

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        mg.save(signals.T.reshape(len(gradients), 1, -1, _PEER_VOXELS), Path(folder, "dwi.nii"))
        scheme = np.column_stack([gradients.bvecs, gradients.bvals])
        np.savetxt(Path(folder, "dwi.scheme"), scheme, header="VERSION: BVECTOR", comments="")
        amico.lut.precompute_rotation_matrices(12, 500)  # amico.setup() for the default directions alone
        evaluation = amico.Evaluation(folder, ".")
        evaluation.set_config("nthreads", thread_count())
        evaluation.set_config("doComputeRMSE", True)
        evaluation.load_data("dwi.nii", "dwi.scheme")
        evaluation.set_model("NODDI")
        evaluation.generate_kernels()
        evaluation.load_kernels()
        time = seconds(evaluation.fit)
    maps, axes, rmse = (evaluation.RESULTS[name].swapaxes(0, 1).reshape(len(signals), -1) for name in _AMICO_MAPS)
    ndi, odi, fiso = maps.T
    s0 = signals[:, gradients.bvals == 0].mean(axis=1)
    implied = s0[:, None] * _noddi(gradients, ndi[:, None], np.maximum(odi, 0.01)[:, None], fiso[:, None], axes)
    residuals = {
        "AMICO's mixture of atoms": rmse[:, 0] * s0,
        "NODDI at AMICO's maps": np.sqrt(np.mean((signals - implied) ** 2, axis=1)),
    }
    return time, ndi, residuals
