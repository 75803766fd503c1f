"""The tests that a permutation `Result` holds, whichever operator made it. It knows nothing of Qt or of layers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.stats.inference import critical_value, least_p
from napari_medgpu.stats.reporting.cluster_table import cluster_table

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
        voxel = f"|{name}|" if self.statistic.two_sided else name
        score = voxel if self.kind == "voxel" else KINDS[self.kind].removeprefix("cluster ")
        shuffles = f"{'all ' * self.figure('exhaustive')}{len(self.maxima):,} {self.figure('shuffling')}"
        return f"largest {score} in {shuffles}"

    @property
    def least_p(self) -> float:
        return float(self.p.volume.data.min())

    @property
    def p_floor(self) -> float:
        return least_p(self.result.tables[f"{self.prefix}null"]["voxel"].to_numpy())

    def critical(self, alpha: float) -> float:
        return critical_value(self.maxima, alpha)

    def passes(self, alpha: float) -> np.ndarray:
        p = to_host(self.p.volume.data)
        return p <= p.dtype.type(alpha)  # a p of 1 in 20 must count at 0.05, however it was rounded

    def significant(self, alpha: float) -> Volume:
        """The statistic where the corrected p is at most `alpha`. Elsewhere it is NaN, since 0 is a value too."""
        volume = self.statistic.volume
        return volume.with_data(np.where(self.passes(alpha), to_host(volume.data), np.float32(np.nan)))

    def clusters(self, alpha: float) -> "DataFrame":
        connectivity = self.result.settings.get("connectivity") or 26
        return cluster_table(self.statistic.volume, self.p.volume, alpha, connectivity)


@dataclass(frozen=True, eq=False)
class Parametric(Inference):
    """The same statistic, with a parametric correction in place of the permutations."""

    method: str

    @property
    def p_name(self) -> str:
        return f"p_parametric_{self.method}"


def inferences_in(result: Result) -> list[Inference]:
    """All of them, contrast by contrast. There are none unless the result is of a permutation test."""
    prefixes = [name.removesuffix("null") for name in result.tables if name.rpartition("/")[2] == "null"]
    return [
        Inference(result, prefix, kind)
        for prefix in prefixes
        for kind in KINDS
        if kind in result.tables[f"{prefix}null"]
    ]


def first_shown(inferences: list[Inference]) -> Inference:
    """The first contrast. Voxelwise inference is always there, so any other kind is the one that was wanted."""
    return [item for item in inferences if item.prefix == inferences[0].prefix][-1]
