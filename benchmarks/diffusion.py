"""Times `dmri.fit`, from the user's array to the user's result, on a simulated two-shell brain scan."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import napari_medgpu as mg

_TISSUES = 4096  # distinct truths; every voxel has noise of its own
_SPHERE_POINTS = 2000
_S0, _SNR = 1000, 25
_PEER_VOXELS = 5000


def run(device: str, quick: bool) -> list[dict[str, object]]:
    """A row for the tensor and one for NODDI."""
    shape, voxels = ((20, 24, 20), 4000) if quick else ((91, 109, 91), 230_000)
    gradients, mask = _gradients(), _brain(shape, voxels)
    signals, true_ndi = _signals(gradients, voxels)
    scan = np.zeros((len(gradients), *shape), np.float32)
    scan[:, mask] = signals

    rows: list[dict[str, object]] = []
    for model in ("tensor", "noddi"):
        fit = partial(mg.dmri.fit, scan, model, gradients=gradients, mask=mask, device=device)
        first, result = _timed(fit)
        seconds = statistics.median(_timed(fit)[0] for _ in range(3 if quick or device == "cpu" else 7))
        note, peer_seconds = f"{voxels / seconds:,.0f} voxels/s on {result.device}", None
        if model == "noddi":
            error = np.median(np.abs(result["ndi"].data[mask] - true_ndi))
            note += f"; median error of NDI {error:.3f} at SNR {_SNR}"
        else:
            peer_seconds = _dipy_seconds(signals, gradients)
        rows.append(
            {
                "job": f"dmri.fit {model}, {voxels:,} x {len(gradients)}",
                "seconds": seconds,
                "first_call_seconds": first,
                "peer": peer_seconds and f"DIPY WLS, one thread, scaled from {min(voxels, _PEER_VOXELS):,} voxels",
                "peer_seconds": peer_seconds,
                "note": note,
            }
        )
    return rows


def _timed(job: Callable[[], mg.Result]) -> tuple[float, mg.Result]:
    started = time.perf_counter()
    result = job()
    return time.perf_counter() - started, result


def _hemisphere(count: int) -> np.ndarray:
    """Evenly spread axes, on a Fibonacci spiral."""
    z, azimuth = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z])


def _gradients() -> mg.dmri.Gradients:
    bvecs = np.vstack([np.zeros((6, 3)), _hemisphere(32), _hemisphere(64)])
    return mg.dmri.Gradients(np.repeat([0, 1000, 2000], [6, 32, 64]), bvecs)


def _brain(shape: tuple[int, ...], voxels: int) -> np.ndarray:
    """An ellipsoid of exactly this many voxels."""
    radii = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, length) for length in shape)))
    mask = np.zeros(shape, bool)
    mask.flat[np.argsort(radii, axis=None)[:voxels]] = True
    return mask


def _signals(gradients: mg.dmri.Gradients, voxels: int) -> tuple[np.ndarray, np.ndarray]:
    """(measurements, voxels) with Rician noise, from white matter to fluid, and each voxel's true NDI."""
    rng = np.random.default_rng(0)
    ndi, odi, free = rng.uniform((0.2, 0.05, 0), (0.8, 0.7, 1), (_TISSUES, 3)).T[:, :, None]
    fiso = free**4  # little free water in most voxels, and nearly all in a few
    axes = rng.normal(size=(_TISSUES, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    points = _hemisphere(_SPHERE_POINTS)
    watson = np.exp((axes @ points.T) ** 2 / np.tan(np.pi / 2 * odi))
    watson /= watson.sum(axis=1, keepdims=True)
    along, squares = gradients.bvals * 1.7e-3, (points @ gradients.bvecs.T) ** 2
    inside, outside = watson @ np.exp(-along * squares), np.exp(-along * (1 - ndi + ndi * (watson @ squares)))
    clean = (1 - fiso) * (ndi * inside + (1 - ndi) * outside) + fiso * np.exp(-gradients.bvals * 3e-3)

    chosen = rng.integers(_TISSUES, size=voxels)
    real, imaginary = rng.standard_normal((2, len(gradients), voxels), np.float32) / _SNR
    return _S0 * np.hypot(clean.T.astype(np.float32)[:, chosen] + real, imaginary), ndi[chosen, 0]


def _dipy_seconds(signals: np.ndarray, gradients: mg.dmri.Gradients) -> float | None:
    try:
        from dipy.core.gradients import gradient_table
        from dipy.reconst.dti import TensorModel
    except ImportError:
        return None
    model = TensorModel(gradient_table(gradients.bvals, bvecs=gradients.bvecs), fit_method="WLS")
    subset = np.ascontiguousarray(signals[:, :_PEER_VOXELS].T)
    with threadpool_limits(1):
        model.fit(subset[:100])
        started = time.perf_counter()
        model.fit(subset)
        return (time.perf_counter() - started) * signals.shape[1] / len(subset)
