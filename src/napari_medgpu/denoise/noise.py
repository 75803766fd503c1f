"""A scan's noise, as the filters need to know it."""

import math
from dataclasses import dataclass, field

import numpy as np

from napari_medgpu.denoise.axes import Frames
from napari_medgpu.denoise.background import Background
from napari_medgpu.denoise.channels import Components
from napari_medgpu.filters.local_pca.noise import ScanNoise

_LEAST_POWER = 0.005  # of the noise at any frequency, so that no filter expects none


@dataclass(frozen=True)
class Ramp:
    """A variance that rises with the local mean, between two limits."""

    offset: float
    slope: float
    least: float
    most: float

    def __call__(self, means: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(self.offset + self.slope * means, self.least, self.most))


@dataclass(frozen=True, eq=False)
class LevelMap:
    """A factor on the noise's standard deviation, linear between the centres of cells."""

    factors: np.ndarray
    """(z, y, x)"""
    centres: tuple[np.ndarray, ...]

    def weights(self, axis: int, span: slice) -> np.ndarray:
        """Of each cell (columns) at each position (rows) along z, y or x."""
        centres = self.centres[axis]
        positions = np.arange(span.start, span.stop)
        return np.stack([np.interp(positions, centres, one) for one in np.eye(len(centres))], axis=1)


@dataclass(frozen=True, eq=False)
class Noise:
    """All that is learnt from the whole scan. With it, any part is filtered just as it would be within the whole.

    A voxel's variance is `sigma`², times the squares of `levels` there and of its frame's level, times `ramp` of the
    mean around it.
    """

    sigma: float
    model: str = "gaussian"
    ramp: Ramp | None = None
    """For Rician noise, it takes the mean in units of the local sigma."""
    levels: LevelMap | None = None
    frame_levels: np.ndarray | None = None
    """For each frame, a factor on the standard deviation."""
    correlation: dict[int, np.ndarray] = field(default_factory=dict)
    """Between voxels 1, 2, ... apart, for those of the axes (t, z, y, x) along which there is any."""
    components: Components | None = None
    """For channels."""
    background: Background | None = None
    typical_value: float = 0.0
    has_missing: bool = False
    """Whether NaN is known to occur."""
    frames: Frames | None = None
    """What the frames were found to be."""
    complex_sigma: float | None = None
    """For channels, if they are magnitudes: the standard deviation of the complex signal."""
    is_real_valued: bool = False
    """Whether the values go below 0 as Gaussian noise does, so that they have no floor."""
    pca: ScanNoise | None = None
    """For local PCA, which needs nothing else."""

    @property
    def has_levels(self) -> bool:
        return self.levels is not None or self.frame_levels is not None

    @property
    def typical_sigma(self) -> float:
        """The standard deviation at a typical voxel; for Rician noise and channels, that of the complex signal."""
        if self.model == "gaussian" and self.complex_sigma and not self.is_real_valued:
            return self.complex_sigma
        if self.model == "poisson" and self.ramp:
            return float(self.sigma * np.sqrt(self.ramp(np.array(self.typical_value))))
        return float(self.sigma)

    def describe(self) -> str:
        traits = [self.model.capitalize()]
        if self.ramp and self.model == "gaussian":
            traits.append("rising with intensity")
        if self.levels or (self.pca and np.ptp(self.pca.levels)):
            traits.append("varying over the image")
        if self.frame_levels is not None:
            traits.append("varying between frames")
        if self.correlation:
            traits.append("correlated")
        return ", ".join(traits)

    def correlation_rows(self, axes: list[int]) -> np.ndarray:
        """As in `method.Task`. White noise is mixed into a row whose errors would give it a negative spectrum."""
        reach = max((len(self.correlation.get(axis, ())) for axis in axes), default=0)
        cosines = np.cos(np.outer(np.linspace(0, math.pi, 65), np.arange(1, reach + 1)))
        rows = []
        for axis in axes:
            measured = self.correlation.get(axis, np.zeros(0))
            side = np.pad(measured, (0, reach - len(measured)))
            side *= (1 - _LEAST_POWER) / max(1 - _LEAST_POWER, -2 * (cosines @ side).min())
            rows.append([*side[::-1], 1.0, *side])
        return np.array(rows)
