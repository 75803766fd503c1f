"""The tests that the `Result` of a permutation test holds, whichever operator made it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.stats.inference import critical_value, least_p
from napari_medgpu.stats.reporting.cluster_table import ClusterListing
from napari_medgpu.stats.reporting.listings import listing_of, prefixes_in

if TYPE_CHECKING:
    from pandas import DataFrame

KINDS = {"voxel": "voxelwise", "extent": "cluster extent", "mass": "cluster mass", "tfce": "TFCE"}


@dataclass(frozen=True, eq=False)
class Inference:
    """One contrast, corrected in one way."""

    result: Result
    prefix: str
    """Of the contrast's maps, tables and figures. It is empty where there is only one contrast."""
    kind: str

    def figure(self, name: str) -> Any:
        return self.result.summary[self.prefix + name]

    @property
    def contrast(self) -> str:
        return self.figure("contrast")

    @property
    def has_maps(self) -> bool:
        """A test of a table of regions has none, but a table `regions`."""
        return bool(self.result.maps)

    @property
    def is_two_sided(self) -> bool:
        if self.has_maps:
            return self.statistic.two_sided
        return bool(self.result.settings.get("two_sided")) and self.figure("statistic") == "t"

    @property
    def regions(self) -> "DataFrame":
        return self.result.tables[f"{self.prefix}regions"]

    @property
    def ranked_regions(self) -> "DataFrame":
        """The most significant first. Many share a p of 1, and go by the statistic in the direction that was tested."""
        statistic = self.regions[self.figure("statistic")]
        strength = statistic.abs() if self.is_two_sided else statistic
        return self.regions.iloc[np.lexsort((-strength, self.regions["p_fwe"]))].reset_index(drop=True)

    @property
    def statistic(self) -> Map:
        return self.result.maps[self.prefix + self.figure("statistic")]

    @property
    def p_name(self) -> str:
        return "p_fwe" if self.kind == "voxel" else f"{self.kind}_p_fwe"

    @property
    def p(self) -> Map:
        return self.result.maps[self.prefix + self.p_name]

    @property
    def effect(self) -> Map | None:
        return self.result.maps.get(f"{self.prefix}effect")

    @property
    def maxima(self) -> np.ndarray:
        """Each shuffle's largest score. The observed one is the first."""
        return self.result.tables[f"{self.prefix}null"][self.kind].to_numpy(np.float64)

    @property
    def null_title(self) -> str:
        """What `maxima` holds, in words."""
        name = self.figure("statistic")
        voxel = f"|{name}|" if self.is_two_sided else name
        score = voxel if self.kind == "voxel" else KINDS[self.kind].removeprefix("cluster ")
        return f"largest {score} in {'all ' * self.figure('exhaustive')}{self.shuffles}"

    @property
    def shuffles(self) -> str:
        """Such as "5,000 sign flips"."""
        return f"{len(self.maxima):,} {self.figure('shuffling')}"

    @property
    def least_p(self) -> float:
        return float(self.p.volume.data.min() if self.has_maps else self.regions["p_fwe"].min())

    @property
    def p_floor(self) -> float:
        return least_p(self.result.tables[f"{self.prefix}null"]["voxel"].to_numpy())

    def critical(self, alpha: float) -> float:
        return critical_value(self.maxima, alpha)

    def passes(self, alpha: float) -> np.ndarray:
        p = to_host(self.p.volume.data)
        return (p <= p.dtype.type(alpha)) & (p < 1)  # a p of 1 in 20 must count at 0.05, however it was rounded

    def significant(self, alpha: float) -> Volume:
        """The statistic where the corrected p is at most `alpha`. Elsewhere it is NaN, since 0 is a value too."""
        volume = self.statistic.volume
        return volume.with_data(np.where(self.passes(alpha), to_host(volume.data), np.float32(np.nan)))

    def peak_mm(self, alpha: float) -> np.ndarray:
        """Where the strongest significant voxel is, or the strongest of all if none is significant."""
        volume = self.statistic.volume
        values = to_host(volume.data)
        strength = np.nan_to_num(np.abs(values) if self.is_two_sided else values, nan=-np.inf)
        if (passes := self.passes(alpha)).any():
            strength = np.where(passes, strength, -np.inf)
        voxel = (0, *np.unravel_index(strength.argmax(), strength.shape))[-3:]
        return np.asarray(volume.affine @ [*voxel[::-1], 1])[:3]

    def clusters(self, alpha: float) -> ClusterListing:
        """They are named by the result's atlas, if it has one."""
        return listing_of(self.result, self.prefix, self.kind, alpha)


@dataclass(frozen=True, eq=False)
class Parametric(Inference):
    """The same statistic, with a parametric correction in place of the permutations."""

    method: str

    @property
    def p_name(self) -> str:
        return f"p_parametric_{self.method}"


def inferences_in(result: Result) -> list[Inference]:
    """All of them, contrast by contrast. There are none unless the result is of a permutation test."""
    return [
        Inference(result, prefix, kind)
        for prefix in prefixes_in(result)
        for kind in KINDS
        if kind in result.tables[f"{prefix}null"]
    ]


def first_shown(inferences: list[Inference], prefix: str | None = None, kind: str | None = None) -> Inference:
    """That of this contrast and kind where there is one, else of the first contrast and its last kind.

    Voxelwise inference is always there and first, so any other kind is the one that was wanted.
    """
    prefix = prefix if any(item.prefix == prefix for item in inferences) else inferences[0].prefix
    own = [item for item in inferences if item.prefix == prefix]
    return next((item for item in own if item.kind == kind), own[-1])
