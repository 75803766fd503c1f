"""Tells brain states apart in single volumes: linear discriminants of the voxels that differ most between them."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.paradigm import REST
from napari_medgpu.fmri.realtime.ranking import Ranking
from napari_medgpu.io.tables.events import BASELINES

FEWEST_EXAMPLES = 3
"""Of each class."""
_MEMORY_SECONDS, _LAG_SECONDS = 100.0, 20.0  # of each voxel's baseline
_VOXELS = 200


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
        self._least_weight = tr / _MEMORY_SECONDS
        self._count = 0
        self.lag = math.ceil(_LAG_SECONDS / tr)
        self._means: deque[Array] = deque(maxlen=self.lag + 1)

    def __call__(self, values: Array) -> Array:
        self._count += 1
        weight = max(1 / self._count, self._least_weight)
        last = self._means[-1] if self._means else values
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
        self._backend = backend
        self.classes = tuple(classes)
        self._ranking = Ranking(backend, self.classes, voxels)
        self._lessons = [_Lesson()]
        self.places: Array | None = None
        """The voxels that it looks at, once it is trained."""

    @property
    def is_trained(self) -> bool:
        return self.places is not None

    def learn(self, features: Array, condition: str | None) -> None:
        """The volumes of other conditions count too: they show what the noise is like."""
        example = self._backend.download(features.astype(np.float16))
        self._ranking.add(features, condition)
        self._lessons[-1].conditions.append(condition)
        self._lessons[-1].examples.append(example)

    def end_run(self) -> None:
        self._lessons.append(_Lesson())
        self._ranking.end_run()

    def train(self) -> None:
        """It needs `FEWEST_EXAMPLES` of each class."""
        lessons = [lesson for lesson in self._lessons if lesson.examples]
        # Few volumes say little about the noise, so its estimates are drawn towards equal and independent voxels.
        doubt = _VOXELS / (_VOXELS + sum(len(lesson.examples) for lesson in lessons))
        places = self._ranking.best(_VOXELS, doubt)
        self._weights, self._offsets = _fitted(lessons, self.classes, places, doubt)
        self.places = self._backend.upload(places)

    def forget_examples(self, count: int | None = None) -> None:
        """Free all that are left, or the latest `count` of a run."""
        if count is None:
            self._lessons.clear()
        elif self._lessons:
            del self._lessons[-1].examples[-count:]
            if not self._lessons[-1].examples:
                self._lessons.pop()

    def probabilities(self, detrended: Array) -> np.ndarray:
        evidence = self._weights @ self._backend.download(detrended.take(self.places)) + self._offsets
        odds = np.exp(evidence - evidence.max())
        return np.asarray(odds / odds.sum())


def _fitted(
    lessons: Sequence[_Lesson], classes: Sequence[str], places: np.ndarray, doubt: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's weights and offset. All classes count as equally likely."""
    runs = [np.array([example.take(places) for example in lesson.examples], np.float64) for lesson in lessons]
    features = np.vstack([run - run.mean(axis=0) for run in runs])
    means = {}
    conditions = np.concatenate([lesson.conditions for lesson in lessons])
    for name in set(conditions):
        means[name] = features[conditions == name].mean(axis=0)
        features[conditions == name] -= means[name]
    covariance = features.T @ features / len(features)
    variances = covariance.diagonal() + 1e-6 * covariance.trace() / len(places) + 1e-30
    centres = np.array([means[name] for name in classes])
    weights = np.linalg.solve((1 - doubt) * covariance + doubt * np.diag(variances), centres.T).T
    return weights, -(weights * centres).sum(axis=1) / 2
