"""Tells brain states apart in single volumes: linear discriminants of the voxels that differ most between them."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.cleaning import Cleaned
from napari_medgpu.fmri.realtime.paradigm import REST
from napari_medgpu.io.events import BASELINES

FEWEST_EXAMPLES = 3
"""Of each class."""
_MEMORY_SECONDS, _LAG_SECONDS = 100.0, 20.0  # of each voxel's baseline
_VOXELS = 200
_LEAST_VARIANCE = 1e-10  # where the image is blank, only rounding varies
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


class Features:
    """Each voxel's change, less its share of the whole image's, as a fraction of the image's brightness."""

    def __init__(self, backend: Backend, reference: np.ndarray, level: np.ndarray) -> None:
        self._xp, self._mean = backend.xp, np.float32(reference.mean(dtype=np.float64))
        self._scale = np.float32(1 / (np.abs(level).mean(dtype=np.float64) or 1))
        has_brightness = self._mean > np.abs(reference).mean(dtype=np.float64) / 2  # not if its mean was removed
        self._share = backend.upload(level / self._mean if has_brightness else 0 * level)

    def __call__(self, cleaned: Cleaned) -> Array:
        change = cleaned.smoothed - (cleaned.image.mean() - self._mean) * self._share
        return self._xp.clip(change * self._scale, -_LARGEST, _LARGEST)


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

    sums: Array
    """Of each class, of the squares of all classes, and of all volumes."""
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
        self._lesson = _Lesson(backend.xp.zeros((len(classes) + 2, voxels), np.float32))
        self._lessons: list[_Lesson] = []
        self._fit: Future[tuple[np.ndarray, ...]] | None = None
        self._places: Array | None = None

    @property
    def is_trained(self) -> bool:
        return self._fit is not None

    def learn(self, features: Array, condition: str | None) -> None:
        """The volumes of other conditions count too: they show what the noise is like."""
        lesson = self._lesson
        lesson.conditions.append(condition)
        lesson.examples.append(self._backend.download(features.astype(np.float16)))
        lesson.sums[-1] += features
        if condition in self.classes:
            self.counts[self.classes.index(condition)] += 1
            lesson.sums[self.classes.index(condition)] += features
            lesson.sums[-2] += features * features

    def end_run(self) -> None:
        lesson, self._lesson = self._lesson, _Lesson(self._backend.xp.zeros_like(self._lesson.sums))
        if lesson.examples:
            lesson.sums = self._backend.download(lesson.sums)
            self._lessons.append(lesson)

    def train(self) -> bool:
        """Start, if there are enough examples. It goes on in another thread, while the next volume is scanned."""
        if self.counts.min() < FEWEST_EXAMPLES:
            return False
        self.end_run()
        pool = ThreadPoolExecutor(1, "medgpu")
        self._fit, self._lessons = pool.submit(_fitted, self._lessons, self.classes), []
        pool.shutdown(wait=False)
        return True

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


def _fitted(lessons: Sequence[_Lesson], classes: Sequence[str]) -> tuple[np.ndarray, ...]:
    """The chosen voxels, and each class's weights and offset. All classes count as equally likely."""
    # Few volumes say little about the noise, so its estimates are drawn towards equal and independent voxels.
    doubt = _VOXELS / (_VOXELS + sum(len(lesson.examples) for lesson in lessons))
    places = _most_telling(lessons, classes, doubt)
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


def _most_telling(lessons: Sequence[_Lesson], classes: Sequence[str], doubt: float) -> np.ndarray:
    """The voxels whose variance the classes explain best. `doubt` times the mean variance is added to each one's."""
    counts = np.array([[lesson.conditions.count(name) for name in classes] for lesson in lessons], np.float32)
    sums, squares = np.zeros_like(lessons[0].sums[:-2]), np.zeros_like(lessons[0].sums[-2])
    for lesson, own in zip(lessons, counts, strict=True):
        mean = lesson.sums[-1] / len(lesson.examples)
        sums += lesson.sums[:-2] - own[:, None] * mean
        squares += lesson.sums[-2] - mean * (2 * lesson.sums[:-2].sum(axis=0) - own.sum() * mean)
    mean_part = sums.sum(axis=0) ** 2 / counts.sum()
    between = 1 / counts.sum(axis=0) @ sums**2 - mean_part
    total = squares - mean_part
    explained = between / np.maximum(total + doubt * total.mean(), _LEAST_VARIANCE * counts.sum())
    return np.sort(np.argpartition(-explained, min(_VOXELS, len(explained) - 1))[:_VOXELS])
