"""How strong the noise is where: from second differences, (t, z, y, x, block), and the local means beside them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from napari_medgpu.denoise import rician
from napari_medgpu.denoise.noise import LevelMap, Ramp
from napari_medgpu.denoise.sample import normal_blocks, spread, spreads, thinning

TAIL = 0.2
"""By which a small block's large differences may exceed a normal distribution's, and still show the noise."""

_BINS = 16
_LEAST_IN_A_BIN = 200
_MOST_IN_A_CELL = 1500
_RISE = 1.35  # of the standard deviation from dark to bright, below which one level serves as well
_GROWTH_BINS = 8
_TEXTURE = 1.2  # times the growth where the image is quietest; more is due to anatomy
_FEW_COUNTS = 0.3  # a local mean below this says little, and is taken as this


def usable_pairs(differences: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Enough of both as flat arrays, without NaN."""
    usable = np.flatnonzero(~np.isnan(differences))
    usable = usable[thinning(len(usable), 40_000)]
    return differences.ravel()[usable], np.broadcast_to(means, differences.shape).ravel()[usable].astype(float)


@dataclass(frozen=True, eq=False)
class Growth:
    """For some intensities: the size of differences over one voxel, and how many times larger those over two are.

    For white noise they are the same, and for anatomy far larger.
    """

    intensities: np.ndarray
    sizes: np.ndarray
    factors: np.ndarray

    @property
    def where_quietest(self) -> float:
        return float(self.factors[self.sizes.argmin()])

    def without_texture(self, differences: np.ndarray, means: np.ndarray) -> np.ndarray:
        """`differences`, scaled down where they are larger because of anatomy, as in tissue beside air."""
        excess = np.clip(self.factors / (_TEXTURE * max(1, self.where_quietest)), 1, self.sizes / self.sizes.min())
        return np.asarray(differences / np.interp(means, self.intensities, excess).astype(np.float32))


def find_growth(
    differences: np.ndarray, means: np.ndarray, wider: Callable[[], tuple[np.ndarray, np.ndarray]]
) -> Growth | None:
    """None if the differences are alike at all intensities. `wider` gives both arrays over two voxels."""
    pairs = usable_pairs(differences, means)
    if len(pairs[1]) < _GROWTH_BINS * _LEAST_IN_A_BIN:
        return None
    edges = np.quantile(pairs[1], np.linspace(0, 1, 2 * _GROWTH_BINS + 1))

    def by_intensity(values: np.ndarray, at: np.ndarray) -> np.ndarray:
        bins = np.searchsorted(edges[2:-1:2], at)
        groups = [values[bins == number] for number in range(_GROWTH_BINS)]
        return np.array([spread(group) if len(group) >= _LEAST_IN_A_BIN / 2 else np.nan for group in groups])

    near = by_intensity(*pairs)
    if not np.nanmax(near) > _RISE * np.nanmin(near):
        return None
    far = by_intensity(*usable_pairs(*wider()))
    known = (near > 0) & (far > 0)
    return Growth(edges[1::2][known], near[known], far[known] / near[known]) if known.any() else None


def fit_ramp(differences: np.ndarray, means: np.ndarray) -> Ramp | None:
    """The variance against intensity, relative to the typical one; None unless it clearly rises."""
    differences, means = usable_pairs(differences, means)
    bins = min(_BINS, len(means) // _LEAST_IN_A_BIN)
    if bins < 4:
        return None
    order = np.argsort(means)[: len(means) // bins * bins].reshape(bins, -1)
    mean = means[order].mean(axis=1)
    typical = spread(differences)
    variance = (spreads(differences[order].T)[0] / typical) ** 2
    if not variance.min() > 0 or mean[3] == mean[0]:
        return None
    fits = []
    for knee in range(3, bins + 1):  # the bins from there on are level
        slope, offset = _line(mean[:knee], variance[:knee])
        most = variance[knee:].mean() if knee < bins - 1 else offset + slope * means[order[-1, -order.shape[1] // 50]]
        ramp = Ramp(offset, slope, float(variance.min()), float(max(most, variance.min())))
        fits.append((float(np.std(np.log(ramp(mean) / variance))), knee, ramp))
    error, _, ramp = min(fits)
    low, high = ramp(mean[[0, -1]])
    return ramp if high > _RISE**2 * low and error < 0.5 * np.std(np.log(variance)) else None


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Slope and offset, with the least relative error."""
    weights = y**-2.0
    x_mean = np.average(x, weights=weights)
    y_mean = np.average(y, weights=weights)
    slope = np.sum(weights * (x - x_mean) * (y - y_mean)) / np.sum(weights * (x - x_mean) ** 2)
    return float(slope), float(y_mean - slope * x_mean)


def poisson_sigma(differences: np.ndarray, means: np.ndarray) -> float:
    """The standard deviation where the mean is 1."""
    differences, means = usable_pairs(differences, means)
    bright = means >= max(np.median(means), np.finfo(np.float32).tiny)  # where counts are most nearly normal
    return spread(differences[bright] / np.sqrt(means[bright])) if bright.any() else 0.0


def poisson_ramp(sigma: float) -> Ramp:
    return Ramp(0.0, 1.0, _FEW_COUNTS * max(sigma**2, 1e-30), np.inf)


def rician_sigma(differences: np.ndarray, means: np.ndarray) -> float:
    """That of the complex signal; the magnitude varies less where it is weak."""
    differences, means = usable_pairs(differences, means)
    sigma = spread(differences)
    for _ in range(6):
        sigma = spread(differences / np.sqrt(rician.variance(means / sigma))) if sigma else 0.0
    return sigma


def fit_level_map(
    differences: np.ndarray, centres: tuple[np.ndarray, ...], alike: float, *, above: float = -1.0
) -> tuple[LevelMap | None, float]:
    """Each cell's level over that of all, and by how much its logarithm varies beyond chance.

    `alike` differences tell as much as one would if the noise were white. There is a map only if it varies by more than
    `above`.
    """
    columns = differences.reshape(-1, differences.shape[-1])
    levels, counts = spreads(columns[thinning(len(columns), _MOST_IN_A_CELL // 3)])
    usable = (levels > 0) & normal_blocks(differences, TAIL)[0]
    if np.count_nonzero(usable) < 2:
        return None, 0.0
    grid = tuple(map(len, centres))
    logs = np.log(np.where(usable, levels, 1) / spread(differences))
    chance = 2.5 * alike / np.mean(counts[usable])  # the variance of a median's logarithm, from overlapping differences
    variation = np.sqrt(max(0.0, np.average((logs - np.mean(logs[usable])) ** 2, weights=counts * usable) - chance))
    if variation <= above:
        return None, float(variation)
    from scipy import ndimage

    weights = (counts * usable).reshape(grid).astype(float)
    width = 0.4 if chance < 0.05**2 else 0.7
    total, weight = (ndimage.gaussian_filter(a, width, mode="nearest") for a in (weights * logs.reshape(grid), weights))
    nearest = ndimage.distance_transform_edt(weights == 0, return_distances=False, return_indices=True)
    return LevelMap(np.exp(total[tuple(nearest)] / weight[tuple(nearest)]), centres), float(variation)
