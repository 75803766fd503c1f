"""Tells brain states apart in single volumes: linear discriminants of the voxels that differ most between them."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.paradigm import REST
from napari_medgpu.io.events import BASELINES

FEWEST_EXAMPLES = 3
"""Of each class."""
_MEMORY_SECONDS, _LAG_SECONDS = 100.0, 20.0  # of each voxel's baseline
_VOXELS = 200
_LEAST_VARIANCE = 1e-10  # where the image is blank, only rounding varies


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

    def __init__(self, tr: float) -> None:
        self._least_weight, self._count = tr / _MEMORY_SECONDS, 0
        self.lag = math.ceil(_LAG_SECONDS / tr)
        self._means: deque[Array] = deque(maxlen=self.lag + 1)

    def __call__(self, values: Array) -> Array:
        self._count += 1
        weight, last = max(1 / self._count, self._least_weight), self._means[-1] if self._means else values
        if self._count <= self.lag // 2 + 1:  # until there are older ones, the mean of the run's start serves
            self._means.clear()
        self._means.append(last + np.float32(weight) * (values - last))
        return values - self._means[0]


@dataclass(eq=False)
class _Lesson:
    """The examples of one run."""

    conditions: list[str | None] = field(default_factory=list)
    examples: list[np.ndarray] = field(default_factory=list)


class Classifier:
    """Collects examples, is trained once, and then gives each volume's probabilities.

    Examples lie in the past, so they lose their run's whole mean, which is what a `Detrender`'s mean comes to.
    """

    def __init__(self, backend: Backend, classes: Sequence[str], voxels: int) -> None:
        self._backend, self.classes = backend, tuple(classes)
        self.counts = np.zeros(len(classes), int)
        """The examples of each class."""
        self._lesson, self._lessons = _Lesson(), list[_Lesson]()
        # Sums of each class and of the squares of all classes: in this run, and without their means in the ended ones.
        self._current, self._ended = backend.xp.zeros((2, len(classes) + 1, voxels), np.float32)
        self._of_all_volumes = backend.xp.zeros(voxels, np.float32)
        self._fit: Future[tuple[np.ndarray, ...]] | None = None
        self._places: Array | None = None

    @property
    def is_trained(self) -> bool:
        return self._fit is not None

    def learn(self, features: Array, condition: str | None) -> None:
        """The volumes of other conditions count too: they show what the noise is like."""
        self._lesson.conditions.append(condition)
        self._lesson.examples.append(self._backend.download(features.astype(np.float16)))
        self._of_all_volumes += features
        if condition in self.classes:
            self.counts[self.classes.index(condition)] += 1
            self._current[self.classes.index(condition)] += features
            self._current[-1] += features * features

    def end_run(self) -> None:
        lesson, self._lesson = self._lesson, _Lesson()
        if not lesson.examples:
            return
        self._lessons.append(lesson)
        counts = [lesson.conditions.count(name) for name in self.classes]
        mean = self._of_all_volumes / np.float32(len(lesson.examples))
        self._current[-1] -= mean * (2 * self._current[:-1].sum(axis=0) - np.float32(sum(counts)) * mean)
        self._current[:-1] -= self._column(counts) * mean
        self._ended += self._current
        self._current.fill(0)
        self._of_all_volumes.fill(0)

    def train(self) -> bool:
        """Start, if there are enough examples. It goes on in another thread, while the next volume is scanned."""
        if self.counts.min() < FEWEST_EXAMPLES:
            return False
        self.end_run()
        # Few volumes say little about the noise, so its estimates are drawn towards equal and independent voxels.
        doubt = _VOXELS / (_VOXELS + sum(len(lesson.examples) for lesson in self._lessons))
        explained, pool = self._explained(doubt), ThreadPoolExecutor(1, "medgpu")
        self._fit, self._lessons = pool.submit(_fitted, self._lessons, self.classes, explained, doubt), []
        pool.shutdown(wait=False)
        return True

    def _explained(self, doubt: float) -> np.ndarray:
        """The share of each voxel's variance that the classes explain. `doubt` times the mean is added to each."""
        sums, squares, count = self._ended[:-1], self._ended[-1], np.float32(self.counts.sum())
        mean_part = self._backend.xp.square(sums.sum(axis=0)) / count
        between = (sums * sums / self._column(self.counts)).sum(axis=0) - mean_part
        total = squares - mean_part
        total = self._backend.xp.maximum(total + np.float32(doubt) * total.mean(), _LEAST_VARIANCE * count)
        return self._backend.download(between / total)

    def _column(self, counts: Iterable[int]) -> Array:
        return self._backend.upload(np.fromiter(counts, np.float32)[:, None])

    def wait(self) -> tuple[np.ndarray, ...]:
        assert self._fit is not None
        return self._fit.result()

    def probabilities(self, detrended: Array) -> np.ndarray:
        places, weights, offsets = self.wait()
        if self._places is None:
            self._places = self._backend.upload(places)
        evidence = weights @ self._backend.download(detrended.take(self._places)) + offsets
        odds = np.exp(evidence - evidence.max())
        return np.asarray(odds / odds.sum())


def _fitted(
    lessons: Sequence[_Lesson], classes: Sequence[str], explained: np.ndarray, doubt: float
) -> tuple[np.ndarray, ...]:
    """The chosen voxels, and each class's weights and offset. All classes count as equally likely."""
    places = _largest(explained, min(_VOXELS, len(explained)))
    runs = [np.array([example[places] for example in lesson.examples], np.float64) for lesson in lessons]
    features, means = np.vstack([run - run.mean(axis=0) for run in runs]), {}
    conditions = np.concatenate([lesson.conditions for lesson in lessons])
    for name in set(conditions):
        means[name] = features[conditions == name].mean(axis=0)
        features[conditions == name] -= means[name]
    covariance = features.T @ features / len(features)
    variances = covariance.diagonal() + 1e-6 * covariance.trace() / len(places) + 1e-30
    centres = np.array([means[name] for name in classes])
    weights = np.linalg.solve((1 - doubt) * covariance + doubt * np.diag(variances), centres.T).T
    return places, weights, -(weights * centres).sum(axis=1) / 2


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, in order. Faster than `argpartition`, and of equal values it takes the first on any machine."""
    candidates = np.flatnonzero(~(values < np.partition(values, -count)[-count]))
    return np.sort(candidates[np.argsort(-values[candidates], kind="stable")[:count]])
