"""The loops of k-means on the CPU."""

import numpy as np

from napari_medgpu.compute import in_threads, spans, thread_count
from napari_medgpu.compute.jit import compiled

_MOST_POINTS = 1 << 16  # of a task, which stay in a core's own cache
_VALUES_PER_TASK = 1 << 20


class CpuLoops:
    """See `points.Loops`."""

    def summarise(self, values: np.ndarray) -> np.ndarray:
        return np.array(in_threads(_summarise, values))

    def settle(
        self,
        values: np.ndarray,
        mean: np.ndarray,
        scale: np.ndarray,
        centres: np.ndarray,
        choices: np.ndarray,
        labels: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        def work(part: slice) -> np.ndarray:
            changes = np.zeros_like(sums)
            _settle(values, part.start, part.stop, mean, scale, centres, choices[part], labels, changes)
            return changes

        sums += sum(in_threads(work, spans(len(labels), max(_task_size(values), len(labels) // thread_count() + 1))))

    def distances(self, values: np.ndarray, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
        out = np.zeros(values.shape[1])
        in_threads(
            lambda part: _distances(values, part.start, centres, labels[part], out[part]),
            spans(len(out), _task_size(values)),
        )
        return out


def _task_size(values: np.ndarray) -> int:
    return max(1, min(_MOST_POINTS, _VALUES_PER_TASK // len(values)))


@compiled
def _summarise(feature: np.ndarray) -> tuple[float, float, float, float]:
    first = np.float64(feature[0])
    total = 0.0
    squares = 0.0
    least = np.inf
    most = -np.inf
    for value in feature:
        total += value - first
        squares += (value - first) ** 2
        least = min(least, value)
        most = max(most, value)
    return total, squares, least, most


@compiled
def _settle(
    values: np.ndarray,
    start: int,
    stop: int,
    mean: np.ndarray,
    scale: np.ndarray,
    centres: np.ndarray,
    choices: np.ndarray,
    labels: np.ndarray,
    sums: np.ndarray,
) -> None:
    features, k = centres.shape
    distances = np.empty(k)
    for i in range(start, stop):
        label = np.int64(choices[i - start])
        old = labels[i]
        if label < 0:
            distances.fill(0)
            for f in range(features):
                value = values[f, i]
                row = centres[f]
                for centre in range(k):
                    distances[centre] += (value - row[centre]) ** 2
            label = distances.argmin()
        if label == old:
            continue
        labels[i] = label
        sums[-1] += 1
        for f in range(features + 1):
            amount = np.int64(np.rint((values[f, i] - mean[f]) * scale[f])) if f < features else np.int64(1)
            sums[label * (features + 1) + f] += amount
            if old >= 0:
                sums[old * (features + 1) + f] -= amount


@compiled
def _distances(values: np.ndarray, start: int, centres: np.ndarray, labels: np.ndarray, out: np.ndarray) -> None:
    for f in range(len(values)):
        feature = values[f, start:]
        row = centres[f]
        for i in range(len(out)):
            out[i] += (feature[i] - row[labels[i]]) ** 2
