"""Tells brain states apart in single volumes: logistic regression on the voxels that differ most between them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.paradigm import REST
from napari_medgpu.io.events import BASELINES

FEWEST_EXAMPLES = 3
"""Of each class."""
_MEMORY_SECONDS = 60.0  # of each voxel's running mean and variance
_VOXELS = 500
_TINY = np.float32(1e-36)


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


class RunningScore:
    """Each voxel as a z score against its own recent past, which removes drift without looking ahead."""

    def __init__(self, backend: Backend, voxels: int, tr: float) -> None:
        self._xp, self._least_weight, self._count = backend.xp, min(tr / _MEMORY_SECONDS, 0.5), 0
        self._mean, self._variance = backend.xp.zeros((2, voxels), np.float32)

    def __call__(self, values: Array) -> Array:
        self._count += 1
        weight = np.float32(max(1 / self._count, self._least_weight))
        change = values - self._mean
        self._mean += weight * change
        self._variance += weight * change * change
        self._variance *= 1 - weight
        return change * (1 - weight) / self._xp.sqrt(self._variance + _TINY)


class Classifier:
    """Collects examples, is trained once, and then gives each volume's probabilities."""

    def __init__(self, backend: Backend, classes: Sequence[str], voxels: int) -> None:
        self._backend, self.classes = backend, tuple(classes)
        self._sums = backend.xp.zeros((len(classes) + 1, voxels), np.float32)  # of each class, and of all squares
        self._examples: list[np.ndarray] = []
        self._labels: list[int] = []
        self._fit: Future[tuple[np.ndarray, ...]] | None = None
        self._places: Array | None = None

    @property
    def is_trained(self) -> bool:
        return self._fit is not None

    @property
    def counts(self) -> np.ndarray:
        """The examples of each class."""
        return np.bincount(np.array(self._labels, int), minlength=len(self.classes))

    def learn(self, scores: Array, condition: str | None) -> None:
        if condition in self.classes:
            self._labels.append(self.classes.index(condition))
            self._sums[self._labels[-1]] += scores
            self._sums[-1] += scores * scores
            self._examples.append(self._backend.download(scores.astype(np.float16)))

    def train(self) -> bool:
        """Start, if there are enough examples. It goes on in another thread, while the next volume is scanned."""
        if self.counts.min() < FEWEST_EXAMPLES:
            return False
        pool = ThreadPoolExecutor(1, "medgpu")
        self._fit = pool.submit(_fitted, self._backend.download(self._sums), self._examples, np.array(self._labels))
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


def _fitted(sums: np.ndarray, examples: list[np.ndarray], labels: np.ndarray) -> tuple[Any, ...]:
    """The chosen voxels, and each class's weights and offset."""
    from sklearn.linear_model import LogisticRegression

    mean_part = sums[:-1].sum(axis=0) ** 2 / len(labels)
    between = (1 / np.bincount(labels)).astype(np.float32) @ sums[:-1] ** 2 - mean_part
    explained = between / np.maximum(sums[-1] - mean_part, 1e-3)  # ranks voxels as the F of an ANOVA does
    places = np.sort(np.argpartition(-explained, min(_VOXELS, len(explained) - 1))[:_VOXELS])
    features = np.array([example[places] for example in examples], np.float64)
    fit = LogisticRegression(class_weight="balanced", max_iter=1000).fit(features, labels)
    first = len(sums) - 1 - len(fit.coef_)  # of two classes, the first has no weights
    return places, np.pad(fit.coef_, [(first, 0), (0, 0)]), np.pad(fit.intercept_, (first, 0))
