"""Makes each cluster of a label image one connected piece."""

import numpy as np

from napari_medgpu.cluster.presets.shared import sums_by_label
from napari_medgpu.compute import Backend, Progress, spans
from napari_medgpu.core.volume import Volume

_VALUES_AT_ONCE = 1 << 20


def connect(backend: Backend, volume: Volume, labels: np.ndarray, means: np.ndarray, progress: Progress) -> np.ndarray:
    """New labels, in which each cluster keeps its largest piece and every other piece joins a cluster that it touches.

    Voxels touch through their faces. A piece chooses the cluster whose row of `means` correlates best with its own mean
    in `volume`. Pieces from which no path leads to a kept one get 0.
    """
    inside = labels > 0
    pieces, touching = _pieces(labels)
    sizes = np.bincount(pieces)
    owners = np.zeros(len(sizes), labels.dtype)
    owners[pieces] = labels[inside]
    by_size = np.argsort(-sizes, kind="stable")
    is_stray = np.ones(len(sizes), bool)
    is_stray[by_size[np.unique(owners[by_size], return_index=True)[1]]] = False
    if not is_stray.any():
        return labels
    owners[is_stray] = 0

    rows = np.cumsum(is_stray) - 1  # of each stray piece, in `sums`
    strays = is_stray[pieces]
    values = volume.gather(volume.scatter(strays, inside, "mask").data)
    sums = sums_by_label(backend, values, rows[pieces[strays]], rows[-1] + 1, progress)
    shapes = means - means.mean(axis=1, keepdims=True)
    shapes /= np.maximum(np.linalg.norm(shapes, axis=1, keepdims=True), np.finfo(float).tiny)

    while True:
        touching = touching[:, owners[touching[0]] == 0]
        asking, offering = touching[:, owners[touching[1]] > 0]
        if not len(asking):
            return volume.scatter(owners[pieces], inside, "labels").data
        asking, offers = np.divmod(np.unique(asking * len(means) + owners[offering] - 1), len(means))
        scores = np.empty(len(asking))  # r, but for a factor that is the same for all of a piece's offers
        for part in spans(len(asking), max(1, _VALUES_AT_ONCE // means.shape[1])):
            scores[part] = np.einsum("pt,pt->p", sums[rows[asking[part]]], shapes[offers[part]])
            progress.advance(0)
        ranked = np.argsort(-scores, kind="stable")
        best = ranked[np.unique(asking[ranked], return_index=True)[1]]
        owners[asking[best]] = offers[best] + 1


def _pieces(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The connected piece of each labelled voxel, and the (2, n) pairs of pieces that touch, in both orders."""
    from scipy.sparse import coo_array, csgraph

    inside = labels > 0
    own = labels[inside]
    numbers = np.full(labels.shape, -1, np.int32)
    numbers[inside] = np.arange(len(own))
    faces = []
    for axis in range(labels.ndim):
        along = np.moveaxis(numbers, axis, 0)
        both = (along[:-1] >= 0) & (along[1:] >= 0)
        faces.append([along[:-1][both], along[1:][both]])
    pairs = np.concatenate(faces, axis=1)
    alike = own[pairs[0]] == own[pairs[1]]
    graph = coo_array((np.ones(alike.sum(), bool), tuple(pairs[:, alike])), shape=(len(own), len(own)))
    pieces = csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
    touching = pieces[pairs[:, ~alike]]
    return pieces, np.concatenate([touching, touching[::-1]], axis=1)
