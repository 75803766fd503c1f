"""`cluster.predict`: new voxels labelled by the centres of an earlier fit."""

import os
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster import outcome
from napari_medgpu.cluster.assignment import chooser_for
from napari_medgpu.cluster.coverage import voxels_to_cluster
from napari_medgpu.cluster.lloyd import lloyd
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.options import AutoMask, Features, Voxels
from napari_medgpu.cluster.subspaces import Subspaces, fit_subspaces
from napari_medgpu.cluster.voxels import LARGEST_VALUE, usable_points
from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import (
    Flag,
    Label,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.types import (
    Device,
    FileName,
    Reporter,
)
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_stack
from napari_medgpu.io.results.folder import read_result
from napari_medgpu.io.tables.text import as_path

_OPERATORS = ("cluster.kmeans", "cluster.predict", "cluster.sweep")


@operator("cluster.predict", command="cluster", method="kmeans", revision=2)
def predict(
    data: Features,
    fitted: Annotated[Result | FileName, kinds.Folder(), Flag("--centres"), Label("Centres", empty="a saved result")],
    *,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Label new data by the centres of an earlier k-means, which had the same features in the same order and units.

    Parameters
    ----------
    fitted
        Fit nothing, but take the clusters of this result of kmeans or sweep. Its grid may be another.

    Returns
    -------
    Result
        As that of `kmeans`, with the same centres, and the sizes and the error of `data`.

    Examples
    --------
    >>> import napari_medgpu as mg
    >>> fitted = mg.cluster.kmeans(np.array([[1, 2, 50], [1, 51, 52]]), 2, device="cpu")
    >>> predict(np.array([[40, 3, 9]]), fitted, device="cpu")["labels"].data.tolist()
    [[2, 1, 1]]
    """
    record = Record("cluster.predict")
    volume = as_stack(data, "data")
    inside = voxels_to_cluster(volume, mask, auto_mask, record)
    metric, centres, components = _model(fitted, volume.n_frames, volume.name)
    announce(progress, ["labels"], ["clusters"] if components is None else ["clusters", "components"])
    with compute.on(device) as backend:
        counter = Progress(progress, 1)
        k = len(centres)
        points, inside = usable_points(backend, volume, inside, metric, k, record, counter, least=1)
        if components is None:
            fit = lloyd(points, metric, chooser_for(points, k, "auto"), backend.upload(centres), 0, 0)
        else:
            fit = fit_subspaces(
                points, Subspaces(backend.upload(centres) - points.mean, backend.upload(components)), 0, 0
            )
        counter.finish()
        settings = {
            "fitted": fitted.source if isinstance(fitted, Result) else str(fitted),
        }
        return outcome.result_of(backend, record, volume, inside, metric, fit, np.arange(k), settings, {})


def _model(fitted: Any, frames: int, image: str) -> tuple[Metric, np.ndarray, np.ndarray | None]:
    """The metric, the embedded (k, features) centres, and any (k, components, features)."""
    if not isinstance(fitted, Result | str | os.PathLike):
        raise MedGPUError(f"fitted must be a result of kmeans or its folder, not {type(fitted).__name__}.")
    name = "The fitted result" if isinstance(fitted, Result) else str(fitted)
    if not isinstance(fitted, Result):
        fitted = read_result(as_path(fitted), only=("clusters", "components"))
    operator = fitted.operator
    settings = fitted.settings
    tables = {key: table.rename(columns=lambda name: str(name).lower()) for key, table in fitted.tables.items()}
    try:
        if operator not in _OPERATORS:
            raise MedGPUError(f"{name} is of {operator}. Give a result of cluster.kmeans.")
        clusters = tables["clusters"].sort_values("label")
        clusters = clusters[clusters.filter(like="centre_").notna().any(axis=1)]  # a painted label has no centre
        k = settings["best_k" if operator == "cluster.sweep" else "k"]
        if (count := sum(column.startswith("centre_") for column in clusters)) != frames:
            raise MedGPUError(
                f"{name} has centres of {count} features, but {image} has {frames}. Give the same features."
            )
        metric = Metric.checked(settings["metric"], frames, settings["position_weight"], image)
        components = None
        centres = metric.embedded(clusters[outcome.centre_columns(metric)].to_numpy(np.float64).T).T
        is_sound = clusters["label"].tolist() == list(range(1, k + 1)) and (abs(centres) < LARGEST_VALUE).all()
        if metric.name == "subspace":
            rows = tables["components"].sort_values(["label", "component"])[outcome.component_columns(metric)]
            components = rows.to_numpy(np.float64).reshape(k, -1, frames)
            is_sound &= np.allclose(components @ components.transpose(0, 2, 1), np.eye(components.shape[1]), atol=1e-6)
    except (KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise MedGPUError(
            f"{name} has tables or settings that were changed or cut short. Give them as they were saved."
        )
    return metric, centres, components
