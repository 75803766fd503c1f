"""From a fit to a `Result`, and back from its tables to the centres."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from napari_medgpu.cluster.lloyd import Fit
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.compute import Backend
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.tables import Columns, matrix_columns
from napari_medgpu.core.volume import Volume

POSITION = ["x_mm", "y_mm", "z_mm"]


def centre_columns(metric: Metric) -> list[str]:
    return _numbered("centre", metric.frames) + POSITION * bool(metric.position_weight)


def component_columns(metric: Metric) -> list[str]:
    return _numbered("value", metric.frames)


def result_of(
    backend: Backend,
    record: Record,
    volume: Volume,
    inside: np.ndarray | None,
    metric: Metric,
    fit: Fit,
    order: np.ndarray,
    settings: Mapping[str, Any],
    summary: Mapping[str, Any],
) -> Result:
    """Label n + 1 goes to the fit's cluster `order[n]`."""
    labels = backend.download(backend.upload(np.argsort(order) + 1, np.int32).take(fit.labels))
    numbers = np.arange(1, len(order) + 1)
    sizes = fit.sizes[order]
    tables = {"clusters": cluster_table(volume, sizes, metric.readable(fit.centres)[order], centre_columns(metric))}
    if fit.components is not None and fit.variances is not None:
        each = fit.components.shape[1]
        leading = {"label": numbers.repeat(each), "component": np.tile(np.arange(1, each + 1), len(order))}
        leading["variance"] = fit.variances[order].ravel()
        tables["components"] = leading | matrix_columns(
            fit.components[order].reshape(-1, metric.frames), component_columns(metric)
        )
    return record.result(
        volume,
        [Map(volume.scatter(labels, inside, "labels"), "labels", "The cluster of each voxel", primary=True)],
        tables=tables,
        device=backend.description,
        settings={"k": len(order), "metric": metric.name, "position_weight": metric.position_weight, **settings},
        summary={"voxels": len(labels), **summary, "squared_error": fit.error},
        mask=inside,
    )


def cluster_table(
    volume: Volume, sizes: np.ndarray, centres: np.ndarray, names: list[str] | None = None, **more: np.ndarray
) -> Columns:
    """The table `clusters`. Without `names`, the centres' columns are numbered."""
    leading = {"label": np.arange(1, len(sizes) + 1), "voxels": sizes, "volume_mm3": sizes * volume.voxel_mm3}
    return leading | more | matrix_columns(centres, names or _numbered("centre", centres.shape[1]))


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{number}" for number in range(count)]
