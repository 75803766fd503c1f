"""Finding a contrast and its clusters in the `Result` of a permutation test."""

from napari_medgpu.core.result import Result
from napari_medgpu.core.types import FileName
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.files import checked_path
from napari_medgpu.io.results.folder import read_result
from napari_medgpu.stats.reporting.cluster_table import ClusterListing, find_clusters

ATLAS = "atlas"
"""The map of regions that a result's clusters are named by."""
HIGHEST_LEVEL = 0.2


def as_test(result: Result | FileName) -> Result:
    """The result of a voxelwise test, which may be given as its folder."""
    if not isinstance(result, Result):
        result = read_result(checked_path(result))
    if not kinds_in(result):
        raise MedGPUError(f"This result of {result.operator} has no tested maps. Give a group or subject test of maps.")
    return result


def kinds_in(result: Result) -> dict[str, list[str]]:
    """The kinds of inference, such as "voxel" and "tfce", by the prefix of each contrast's names."""
    tested = [prefix for prefix in prefixes_in(result) if f"{prefix}p_fwe" in result]
    return {prefix: list(result.tables.columns(f"{prefix}null")) for prefix in tested}


def prefixes_in(result: Result) -> list[str]:
    """What the names of each contrast's maps and tables start with. Only a permutation test has any."""
    return [name.removesuffix("null") for name in result.tables if name.rpartition("/")[2] == "null"]


def labels_name(kind: str) -> str:
    return f"{_stem(kind)}cluster_labels"


def listing_of(result: Result, prefix: str, kind: str, level: float) -> ClusterListing:
    return find_clusters(
        result[prefix + result.summary[f"{prefix}statistic"]],
        result[f"{prefix}{_stem(kind)}p_fwe"],
        level,
        result.settings.get("connectivity") or 26,
        result.get(ATLAS),
    )


def _stem(kind: str) -> str:
    return "" if kind == "voxel" else f"{kind}_"
