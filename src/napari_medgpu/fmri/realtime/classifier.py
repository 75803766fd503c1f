"""Tells brain states apart in single volumes: linear discriminants of the voxels that differ most between them."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.paradigm import REST
from napari_medgpu.io.events import BASELINES

FEWEST_EXAMPLES = 3
"""Of each class."""
_MEMORY_SECONDS, _LAG_SECONDS = 100.0, 20.0  # of each voxel's baseline
_VOXELS = 200
_SHRINKAGE = 0.5  # of the noise's correlations, towards 0
_LARGEST = np.float32(1e4)  # times the image's brightness; examples are kept as float16


def checked_classes(classify: object, examples: Sequence[str | None]) -> tuple[str, ...]:
    """The conditions to tell apart. `examples` are the conditions of the volumes to learn from."""
    listed = classify.split(",") if isinstance(classify, str) else classify
    names = [str(name).strip() for name in listed] if isinstance(listed, Iterable) else []
    classes = tuple(dict.fromkeys(REST if name.lower() in BASELINES else name for name in names if name))
    if len(classes) < 2:
        raise MedGPUError(f"classify must name two or more conditions, such as ['task', 'rest'], not {classify!r}.")
    for name in classes:
        if (count := examples.count(name)) < FEWEST_EXAMPLES:
            raise MedGPUError(
                f"The classifier has {count} volumes of {name!r} to learn from, and needs {FEWEST_EXAMPLES}. Choose "
                f"among {', '.join(sorted(set(filter(None, examples))))}, or give it more to learn from."
            )
    return classes


class Detrender:
    """Takes a running mean off each voxel, which removes drift without looking ahead, and knows nothing of the events.

    The mean is the one of some seconds ago. An up-to-date one would take up the very state that is to be recognised.
    """

    def __init__(self, backend: Backend, tr: float, brightness: float) -> None:
        self._xp, self._least_weight, self._count = backend.xp, tr / _MEMORY_SECONDS, 0
        self._scale, self._lag = np.float32(1 / (brightness or 1)), self.lag(tr)
        self._means: deque[Array] = deque(maxlen=self._lag + 1)

    @staticmethod
    def lag(tr: float) -> int:
        """In volumes."""
        return math.ceil(_LAG_SECONDS / tr)

    def __call__(self, values: Array) -> Array:
        self._count += 1
        weight, last = max(1 / self._count, self._least_weight), self._means[-1] if self._means else values
        if self._count <= self._lag // 2 + 1:  # until there are older ones, the mean of the run's start serves
            self._means.clear()
        self._means.append(last + np.float32(weight) * (values - last))
        return self._xp.clip((values - self._means[0]) * self._scale, -_LARGEST, _LARGEST)


class Classifier:
    """Collects examples, is trained once, and then gives each volume's probabilities."""

    def __init__(self, backend: Backend, classes: Sequence[str], voxels: int) -> None:
        self._backend, self.classes = backend, tuple(classes)
        self._sums = backend.xp.zeros((len(classes) + 1, voxels), np.float32)  # of each class, and of all squares
        self._examples: list[np.ndarray] = []
        self._conditions: list[str | None] = []
        self._fit: Future[tuple[np.ndarray, ...]] | None = None
        self._places: Array | None = None

    @property
    def is_trained(self) -> bool:
        return self._fit is not None

    @property
    def counts(self) -> np.ndarray:
        """The examples of each class."""
        return np.array([self._conditions.count(name) for name in self.classes])

    def learn(self, scores: Array, condition: str | None) -> None:
        """The volumes of other conditions count too: they show what the noise is like."""
        self._conditions.append(condition)
        self._examples.append(self._backend.download(scores.astype(np.float16)))
        if condition in self.classes:
            self._sums[self.classes.index(condition)] += scores
            self._sums[-1] += scores * scores

    def train(self) -> bool:
        """Start, if there are enough examples. It goes on in another thread, while the next volume is scanned."""
        if self.counts.min() < FEWEST_EXAMPLES:
            return False
        pool, sums = ThreadPoolExecutor(1, "medgpu"), self._backend.download(self._sums)
        self._fit = pool.submit(self._fitted, sums, self._examples)
        pool.shutdown(wait=False)
        self._examples = []
        return True

    def wait(self) -> tuple[np.ndarray, ...]:
        assert self._fit is not None
        return self._fit.result()

    def probabilities(self, scores: Array) -> np.ndarray:
        places, weights, offsets = self.wait()
        if self._places is None:
            self._places = self._backend.upload(places)
        evidence = weights @ self._backend.download(scores.take(self._places)) + offsets
        odds = np.exp(evidence - evidence.max())
        return np.asarray(odds / odds.sum())

    def _fitted(self, sums: np.ndarray, examples: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The chosen voxels, and each class's weights and offset. All classes count as equally likely."""
        places = _most_telling(sums, self.counts)
        features = np.array([example[places] for example in examples], np.float64)
        conditions, means = np.array(self._conditions), {}
        for name in set(self._conditions):
            means[name] = features[conditions == name].mean(axis=0)
            features[conditions == name] -= means[name]
        covariance = features.T @ features / len(features)
        variances = covariance.diagonal() + 1e-6 * covariance.trace() / len(places) + 1e-30
        centres = np.array([means[name] for name in self.classes])
        weights = np.linalg.solve((1 - _SHRINKAGE) * covariance + _SHRINKAGE * np.diag(variances), centres.T).T
        return places, weights, -(weights * centres).sum(axis=1) / 2


def _most_telling(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The voxels with the highest F in an analysis of variance."""
    mean_part = sums[:-1].sum(axis=0) ** 2 / int(counts.sum())
    between = (1 / counts).astype(np.float32) @ sums[:-1] ** 2 - mean_part
    # Where the image is blank, only rounding varies.
    explained = between / np.maximum(sums[-1] - mean_part, np.float32(1e-10 * counts.sum()))
    return np.sort(np.argpartition(-explained, min(_VOXELS, len(explained) - 1))[:_VOXELS])
