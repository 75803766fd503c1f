"""Whether a protocol can determine a model, by the model's Jacobian at a few points near its start."""

from collections.abc import Collection, Mapping

import numpy as np

from napari_medgpu.dmri.generation.model_code import ModelCode
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.errors import MedGPUError

_POINTS = 24
_LEAST_SINGULAR_VALUE = 1e-4  # of unit columns; b-values that only jitter about one shell give less
_LEAST_COLUMN = 0.01  # of the signal's length; a shorter column is not stretched, since the signal hardly feels it
_WIDEST_SD = 0.15  # of a parameter's range
_WORST_INFLATION = 15  # of its SD, by trading off with others. For ndi, two usual shells give 5.


def check(
    code: ModelCode, table: np.ndarray, fixed: Mapping[str, np.ndarray], scan: str, *, rests_on_priors: bool = False
) -> np.ndarray:
    """Refuse a model that is not finite, or whose free unknowns can trade off exactly, at every point.

    Returns the slopes of the signal by the free unknowns, as (points, measurements, unknowns), for an s0 of 1.
    """
    layout = code.layout
    free = [index for index, name in enumerate(layout.freedoms) if name not in fixed]
    if not free:
        raise MedGPUError(f"Every unknown of {layout.name} is fixed. Leave at least one to fit.")
    with np.errstate(all="ignore"):
        outputs = code.on_arrays.evaluate(np, code.on_arrays.prepare(np, _states(code, fixed)), table)
    values = np.stack(np.broadcast_arrays(*outputs), axis=-1)[..., [0, *(1 + index for index in free)]]
    is_finite = np.isfinite(values).all(axis=2)
    if not is_finite.all(axis=1).any():
        raise MedGPUError(
            f"The signal of {layout.name}, or its slope, is not finite in volume {is_finite.sum(axis=0).argmin()} of "
            f"{scan} (counting from 0). Check the starts, and give a case such as b = 0 its limit with Piecewise."
        )
    values = values[is_finite.all(axis=1)]
    lengths = np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-300)
    jacobians = values[..., 1:] / np.maximum(lengths[..., 1:], _LEAST_COLUMN * lengths[..., :1])
    squares, vectors = np.linalg.eigh(jacobians.transpose(0, 2, 1) @ jacobians)
    best = squares[:, 0].argmax()
    if (is_lost := squares[best] < _LEAST_SINGULAR_VALUE**2).any() and not rests_on_priors:
        shares = np.linalg.norm(vectors[best][:, is_lost], axis=1)
        names = dict.fromkeys(layout.freedoms[index] for index, share in zip(free, shares, strict=True) if share > 0.05)
        raise MedGPUError(
            f"The {table.shape[1]} {layout.data} of {scan} cannot determine {', '.join(names)} in {layout.name}: other "
            f"values give the same signals. Hold {'it' if len(names) == 1 else 'some'} with fixed=, or use a scan "
            "with more kinds of volume."
        )
    return values[..., 1:]


def lost_in_noise(
    layout: Layout, slopes: np.ndarray, fixed: Collection[str], assumed: Mapping[str, float], relative_sigma: float
) -> dict[str, float]:
    """Find the parameters that trade off so nearly that the noise decides them, each with its SD.

    The SDs are the Cramer-Rao bounds. Their lower quartile over the points is taken, since the points are harder than
    most tissue. `assumed` has the precisions that priors and narrowed bounds add, in a state's units. A protocol that
    parts the parameters well loses none for being noisy.
    """
    free = [name for name in layout.freedoms if name not in fixed]
    information = slopes.transpose(0, 2, 1) @ slopes / max(relative_sigma, 1e-6) ** 2
    information += np.diag([assumed.get(name, 0.0) + 1e-6 for name in free])
    variances = np.einsum("pii->pi", np.linalg.pinv(information, hermitian=True))
    inflations = np.median(np.sqrt(np.abs(variances) * np.einsum("pii->pi", information)), axis=0)
    sds = np.quantile(np.sqrt(np.abs(variances)), 0.25, axis=0)
    lost = {}
    for name, sd, inflation in zip(free, sds, inflations, strict=True):
        if name in layout.names[1:]:
            item = layout.parameter(name)
            if inflation > _WORST_INFLATION and sd > _WIDEST_SD * min((item.upper - item.lower) / item.size, 2):
                lost[name] = float(sd * item.size)
    return lost


def _states(code: ModelCode, fixed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Each row of a state with tangents, as (points, 1). The start itself may be special, as when two are equal."""
    layout = code.layout
    rng = np.random.default_rng(0)
    rows = []
    for item in layout.parameters:
        if item.name == "s0":
            rows.append(np.ones(_POINTS))
        elif item.name in fixed:
            usable = fixed[item.name][np.isfinite(fixed[item.name])].astype(np.float64)
            typical = usable[usable != 0] if usable.any() else usable  # a map's background is 0
            rows.append(typical[rng.integers(len(typical), size=_POINTS)])
        else:
            reach = abs(item.start) / 2 or item.size / 4
            lowest = max(item.lower, item.start - reach)
            highest = min(item.upper, item.start + reach)
            rows.append(rng.uniform(lowest, highest, _POINTS) / item.size)
    for _ in layout.axes[:: 1 + layout.twists]:
        rows += list(np.linalg.qr(rng.normal(size=(_POINTS, 3, 3)))[0].reshape(_POINTS, 9).T)
    return [row[:, None] for row in rows]
