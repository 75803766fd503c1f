"""The colours that figures share with the viewer's layers. Importing them loads neither matplotlib nor napari."""

import numpy as np

COLD = [(0.4, 1, 1, 1), (0, 0.25, 1, 1)]
"""Negative values, from the strongest to the weakest."""
HOT = [(0.9, 0, 0, 1), (1, 1, 0.3, 1)]
"""Positive values, from the weakest to the strongest."""

_USUAL_CUT = 3.1  # a one-sided p of 0.001 for z
_KURTOSES = {"mk": 2.0, "mkt": 2.0, "ak": 2.0, "rk": 3.0}  # above any tissue's; noise in the air reaches 10
_LABELS = bytes.fromhex(
    "782506 5bd5f8 9289e8 6c02c1 473a9f abec8a 8fadb2 86909a fef71c f7443b 034e39 71b260 69954a 3c1b87 2e4710 5cb7de "
    "479d76 474258 ef5665 b8507b a62a64 f1b4ec 4b1e20 b4c53e 9c602f 8a431b d8be9a b47dbd a65ea4 607a34 c1e357 d79555 "
    "9e876f 002ceb cae6e0 e18b1e 78f001 7b8e0f e5ddb2 abec8a 42d8a6 46ba8e fef71c f7443b af4bf2 b00c3f 69954a f687a7 "
    "cb32c7"
)
_RAMPS = {
    "gray": [(0, 0, 0, 1), (1, 1, 1, 1)],
    "gray_r": [(1, 1, 1, 1), (0, 0, 0, 1)],
    "hot": HOT,
    "hot_r": HOT[::-1],
    "cold": COLD,
    "signed": [*COLD, (0, 0, 0, 1), *HOT],
}


def ramp(name: str, places: np.ndarray) -> np.ndarray:
    """(..., 3) colours at `places` from 0 to 1 along one of our colour maps, or else one of matplotlib's."""
    places = np.clip(np.nan_to_num(places), 0, 1)
    steps = np.linspace(0, 1, 256)
    if name in _RAMPS:
        stops = np.array(_RAMPS[name], float)[:, :3]
        table = np.stack([np.interp(steps, np.linspace(0, 1, len(stops)), channel) for channel in stops.T], axis=1)
    else:
        from matplotlib import colormaps

        table = colormaps[name](steps)[:, :3]
    return np.asarray(table.astype(np.float32)[np.rint(255 * places).astype(np.uint8)])


def label_colours(labels: np.ndarray) -> np.ndarray:
    """(..., 3) colours, as a new Labels layer of napari gives them."""
    table = np.frombuffer(_LABELS, np.uint8).reshape(-1, 3) / np.float32(255)
    return np.asarray(table[(np.asarray(labels, np.int64) - 1) % len(table)])


def fraction_colours(name: str, description: str) -> str:
    """The colour map of a fraction. FA is grey by custom."""
    return "gray" if name == "fa" or description.startswith("Fractional anisotropy") else "inferno"


def usual_cut(top: float) -> float:
    """Where to cut a statistic that names no threshold: at 3.1 if it goes well beyond that, else at half its peak."""
    return _USUAL_CUT if top > 1.25 * _USUAL_CUT else float(f"{top / 2:.2g}") or 1.0


def window(values: np.ndarray, name: str = "") -> tuple[float, float]:
    """Contrast limits that ignore NaN and a few outliers, and leave an empty background black. `name` is the map's."""
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.any():
        return 0.0, 1.0
    low, high = np.percentile(values[values != 0], (0.2, 99.8))
    if low == high:  # the few others are all that there is to see, such as a phantom's point source
        low = values.min()
        high = values.max()
    if low == high or not values.all():
        low = min(low, 0)
        high = max(high, 0)
    if high > (brightest := _KURTOSES.get(name.rpartition("_")[2], np.inf)) > low:
        return 0.0, brightest
    return float(low), float(high)
