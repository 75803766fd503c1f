"""`cluster.predict`: new voxels labelled by the centres of an earlier fit."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster import outcome
from napari_medgpu.cluster.assignment import chooser_for
from napari_medgpu.cluster.coverage import voxels_to_cluster
from napari_medgpu.cluster.lloyd import lloyd
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.subspaces import Subspaces, fit_subspaces
from napari_medgpu.cluster.voxels import LARGEST_VALUE, usable_points
from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import ImageLike, as_stack
from napari_medgpu.io.result_folder import read_result
from napari_medgpu.io.text import as_path
from napari_medgpu.result import Record, Result, announce

_OPERATORS = ("cluster.kmeans", "cluster.predict", "cluster.sweep")


def predict(
    data: ImageLike | Sequence[ImageLike],
    fitted: Result | str | os.PathLike[str],
    *,
    mask: ImageLike | None = None,
    auto_mask: bool = True,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Give each voxel the label of the nearest centre of an earlier `kmeans`, under that fit's metric.

    Parameters
    ----------
    data : image, or a list of images on one grid
        With the features that were fitted, in their order and units. Its grid may be another.
    fitted : Result or folder name
        A result of `kmeans` or `sweep`, or the folder that it was saved to.
    mask : image, optional
        The voxels to label.
    auto_mask : bool
        Also leave out the voxels that an input does not cover, such as those outside the mask of a fit.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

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
    record, volume = Record("cluster.predict"), as_stack(data, "data")
    inside = voxels_to_cluster(volume, mask, auto_mask, record)
    metric, centres, components = _model(fitted, volume.n_frames, volume.name)
    announce(progress, ["labels"], ["clusters"] if components is None else ["clusters", "components"])
    with compute.on(device) as backend:
        counter, k = Progress(progress, 1), len(centres)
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
            "auto_mask": bool(auto_mask),
        }
        return outcome.result_of(backend, record, volume, inside, metric, fit, np.arange(k), settings, {})


def _model(fitted: Any, frames: int, image: str) -> tuple[Metric, np.ndarray, np.ndarray | None]:
    """The metric, the embedded (k, features) centres, and any (k, components, features)."""
    if not isinstance(fitted, Result | str | os.PathLike):
        raise MedGPUError(f"fitted must be a result of kmeans or its folder, not {type(fitted).__name__}.")
    name = "The fitted result" if isinstance(fitted, Result) else str(fitted)
    if not isinstance(fitted, Result):
        fitted = read_result(as_path(fitted), only=("clusters", "components"))
    operator, settings = fitted.operator, fitted.settings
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
        metric, components = Metric.checked(settings["metric"], frames, settings["position_weight"], image), None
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
