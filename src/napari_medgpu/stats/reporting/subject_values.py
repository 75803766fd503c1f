"""Each subject's values in the clusters of a group test, to plot and to export. All come from the `Result`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.compute import Array, to_host
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Result
from napari_medgpu.core.tables import Columns, as_frame, named_columns
from napari_medgpu.core.types import FileName
from napari_medgpu.core.voxel_values import VoxelValues
from napari_medgpu.errors import MedGPUError, check_amount, check_choice
from napari_medgpu.stats.analysis import Design
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.cluster_table import ClusterListing
from napari_medgpu.stats.reporting.listings import HIGHEST_LEVEL, as_test, kinds_in, listing_of

if TYPE_CHECKING:
    from pandas import DataFrame

SUBJECTS = "design_variables"
"""The table with a row for each map: its name, its subject's number and the design's variables."""
VALUES = "subject_values"
VOXEL_VALUES = "voxel_values"

_OWN_COLUMNS = ("map", "subject")
_COLUMN_OF_VALUES = re.compile(r"(voxel|extent|mass|tfce)_\d+_(mean|peak|subpeak_\d+)|region_\d+(_\d+)?")
_MOST_VALUES = 1 << 24  # beyond which only the voxels that are significant at 0.05 are kept, and then none


def subject_values(
    result: Result | FileName, *, contrast: str | None = None, inference: str | None = None, level: float | None = None
) -> "DataFrame":
    """Give each subject's values in the clusters of a group test, with the design's variables.

    The values were chosen for being significant, so they overstate the effect. Plot them, but do not test them again.

    Parameters
    ----------
    result : Result or folder
    contrast : str, optional
        By default the first.
    inference : {"voxel", "extent", "mass", "tfce"}, optional
        By default the last that was asked for.
    level : float, optional
        The family-wise p of the clusters, up to 0.2. By default that of the result's own table.

    Returns
    -------
    pandas.DataFrame
        A row for each map. ``tfce_2_mean`` is its mean in cluster 2, ``tfce_2_peak`` its value at the peak, and
        ``tfce_2_subpeak_1`` that at the first sub-peak. ``attrs["against"]`` names the variable to plot them against,
        or is None for a test of the mean; ``attrs["is_grouping"]`` says whether that holds groups.
    """
    result = as_test(result)
    kinds = kinds_in(result)
    prefixes = {result.summary[f"{prefix}contrast"]: prefix for prefix in kinds}
    prefixes |= {prefix.rstrip("/"): prefix for prefix in kinds if prefix}
    check_choice("contrast", contrast := next(iter(prefixes)) if contrast is None else contrast, prefixes)
    prefix = prefixes[contrast]
    check_choice("inference", inference := inference or kinds[prefix][-1], kinds[prefix])
    level = result.settings.get("level", ALPHA) if level is None else check_amount("level", level)
    return values_in_clusters(result, prefix, inference, level, listing_of(result, prefix, inference, level))


def values_in_clusters(
    result: Result, prefix: str, inference: str, level: float, listing: ClusterListing
) -> "DataFrame":
    """`subject_values`, for the clusters that were found at `level`."""
    own_level = result.settings.get("level", ALPHA)
    if SUBJECTS not in result.tables:
        raise MedGPUError("This result holds no subjects' values. Run the group test again, or use regions.measure.")
    if (columns := values_table(result, {inference: listing})) is not None:
        table = as_frame(columns)
    elif level == own_level and (saved := result.tables.get(prefix + VALUES)) is not None:
        table = saved[[name for name in saved if name in result.tables[SUBJECTS] or name.startswith(f"{inference}_")]]
    else:
        raise MedGPUError(
            f"The result does not hold the subjects' values for clusters at {level:g}. "
            "Use the level of its own table, or measure the maps in the clusters with regions.measure."
        )
    return with_variable(table, result, prefix)


def with_variable(table: "DataFrame", result: Result, prefix: str) -> "DataFrame":
    """A copy of a table of subjects' values, whose `attrs` say what to plot them against for a contrast."""
    table = table.copy()
    against = _variable_tested(result, prefix)
    table.attrs.update(against=against, is_grouping=against is not None and _is_grouping(table[against]))
    return table


def column_of(inference: str, cluster: int, subpeak: int | None) -> str:
    """The column of `subject_values` for a row of the cluster table, or with no `subpeak` for the cluster's mean."""
    return f"{inference}_{cluster}_{'mean' if subpeak is None else f'subpeak_{subpeak}' if subpeak else 'peak'}"


def subjects_table(names: Sequence[str], design: Design) -> Columns:
    assert design.subjects is not None
    columns: dict[str, Any] = {"map": [name or f"map {row}" for row, name in enumerate(names, 1)]}
    columns["subject"] = design.subject_ids or (design.subjects + 1).astype(str)
    columns |= {name + "_" * _is_taken(name): values for name, values in design.variables.items()}
    return {name: np.asarray(values) for name, values in columns.items()}


def _is_taken(name: str) -> bool:
    return name in _OWN_COLUMNS or bool(_COLUMN_OF_VALUES.fullmatch(name))


def with_voxel_values(result: Result, values: Array, mask: np.ndarray | None) -> Result:
    """Keep those of the (maps, voxels of `mask`) `values` that any level can put in a cluster."""
    least_p = reduce(np.minimum, [item.data for name, item in result.items() if name.endswith("p_fwe")])
    is_kept = least_p <= np.float32(HIGHEST_LEVEL)
    if np.count_nonzero(is_kept) * len(values) > _MOST_VALUES:
        is_kept = least_p <= np.float32(ALPHA)
    places = np.flatnonzero(is_kept)
    columns = places if mask is None else np.flatnonzero(is_kept[mask])
    kept = VoxelValues(places, to_host(values.take(columns, axis=1)))
    return replace(result, outputs=ReadOnly({**result.outputs, VOXEL_VALUES: kept}))


def within_size(result: Result) -> Result:
    """The result without its voxels' values if they are too many to save. Its tables keep those of the clusters."""
    if result.outputs[VOXEL_VALUES].values.size <= _MOST_VALUES:
        return result
    return replace(
        result, outputs=ReadOnly({name: own for name, own in result.outputs.items() if name != VOXEL_VALUES})
    )


def values_table(result: Result, listings: Mapping[str, ClusterListing]) -> Columns | None:
    """The table of `SUBJECTS` with the columns of these kinds of inference, or None if their voxels were not kept."""
    kept: VoxelValues | None = result.outputs.get(VOXEL_VALUES)
    columns = {}
    for kind, listing in listings.items():
        order = np.argsort(listing.clusters, kind="stable")
        if kept is None or (values := kept.at(listing.places[order])) is None:
            return None
        stops = np.cumsum(np.bincount(listing.clusters))
        at_peaks = kept.values[:, np.searchsorted(kept.places, listing.peaks)]
        for row, (cluster, subpeak) in enumerate(
            zip(listing.columns["cluster"], listing.columns["subpeak"], strict=True)
        ):
            if not subpeak:
                own = values[:, stops[cluster - 1] : stops[cluster]]
                columns[column_of(kind, cluster, None)] = own.mean(axis=1, dtype=np.float64).astype(own.dtype)
            columns[column_of(kind, cluster, subpeak)] = at_peaks[:, row]
    return named_columns([*result.tables.columns(SUBJECTS).items(), *columns.items()])


def _is_grouping(variable: Any) -> bool:
    return variable.dtype.kind not in "iuf" or variable.nunique() <= 2


def _variable_tested(result: Result, prefix: str) -> str | None:
    """The variable that explains most of what the contrast compares."""
    weights = np.array(result.settings["contrasts"][result.summary[f"{prefix}contrast"]])
    design = result.tables["design"].to_numpy(np.float64)
    # How each map weighs in the estimate: it is the same for every coding of the design, and free of the nuisance.
    shares = np.linalg.pinv(design).T @ weights[0]
    if abs(shares.sum()) > 1e-6 * np.abs(shares).sum() and np.ptp(design @ weights[0]) < 1e-9:
        return None
    shares -= shares.mean()

    def explained(name: str) -> float:
        variable = result.tables[SUBJECTS][name]
        if _is_grouping(variable):
            groups = variable.factorize()[0]
            return float((np.bincount(groups, shares) ** 2 / np.bincount(groups)).sum())
        centred = variable.to_numpy(np.float64) - variable.mean()
        return float((centred @ shares) ** 2 / (centred @ centred))

    return max((name for name in result.tables[SUBJECTS] if name not in _OWN_COLUMNS), key=explained, default=None)
