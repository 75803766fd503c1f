"""The steps that each volume goes through, and all that a session keeps on its device."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.fmri.realtime.classifier import FEWEST_EXAMPLES, Classifier, Detrender
from napari_medgpu.fmri.realtime.cleaning import Cleaner, is_recorded
from napari_medgpu.fmri.realtime.device_thread import IdleTasks
from napari_medgpu.fmri.realtime.feedback import Regions
from napari_medgpu.fmri.realtime.history import DUPLICATE, LATE, OK, UNALIGNED, History
from napari_medgpu.fmri.realtime.model import RunningModel
from napari_medgpu.fmri.realtime.plan import Plan
from napari_medgpu.fmri.realtime.prewhitening import Pooling, PrewhitenedModel
from napari_medgpu.fmri.realtime.ranking import Ranking
from napari_medgpu.register.rigid.poses import parameters
from napari_medgpu.stats.analysis import Contrast, Design
from napari_medgpu.stats.glm import Model

_BYTES_PER_VOXEL = 150  # of the grid: about what the prepared reference and the work on one volume take
_RECORDED_BYTES_PER_VOXEL = 120  # on top, since a recording keeps every array that it uses
_POOLING_BYTES_PER_VOXEL = 40
_FORGOTTEN_AT_ONCE = 8  # freeing all examples would take longer than a volume may


@dataclass(frozen=True, eq=False)
class Estimate:
    """One contrast in the mask's voxels. Those that cannot be tested hold 0."""

    model: Model
    statistic: np.ndarray
    effect: np.ndarray


class Pipeline:
    """To be used in the device's thread only. What a volume's values do not need is left to its `idle_tasks`."""

    def __init__(self, backend: Backend, plan: Plan, idle_tasks: IdleTasks) -> None:
        self._backend = backend
        self._plan = plan
        self._voxels = int(plan.mask.sum())
        self._detrend = Detrender(plan.paradigm.timing.tr)
        maps = Ranking.maps(len(plan.classes)) + self._detrend.lag + 10 if plan.classes else 0
        each = RunningModel.bytes_per_voxel(plan.design) + 4 * maps
        if plan.is_prewhitened:
            each += PrewhitenedModel.extra_bytes_per_voxel(plan.design, plan.paradigm.timing.tr)
        of_grid = _BYTES_PER_VOXEL + _RECORDED_BYTES_PER_VOXEL * is_recorded(backend, plan)
        if plan.is_prewhitened:
            of_grid += _POOLING_BYTES_PER_VOXEL
        backend.how_many_fit(each * self._voxels + of_grid * plan.mask.size)
        self._cleaner = Cleaner(backend, plan)
        self._regions = Regions(backend, plan.labels, self._cleaner.level, plan.paradigm)
        self.history = History(plan.paradigm, self._regions.names, plan.classes, plan.head_radius)
        self.regions = self._regions.names
        self._examples = Counter[str | None]()
        self._later = idle_tasks.append
        self._pooling = Pooling(backend, plan.reference.volume, plan.mask) if plan.is_prewhitened else None
        self._estimates: dict[str, tuple[int, Estimate]] = {}
        self.model: RunningModel
        self._rehearse()
        self._estimates.clear()
        del self.model
        self.model = self._new_model(plan.design, plan.cubic)
        if plan.classes:
            self.classifier = Classifier(backend, plan.classes, self._voxels)
            self._stock_pool()

    def _new_model(self, design: Design, cubic: bool) -> RunningModel:
        if self._pooling is None:
            return RunningModel(self._backend, design, cubic, self._voxels)
        return PrewhitenedModel(
            self._backend, design, cubic, self._voxels, self._plan.paradigm.timing.tr, self._pooling
        )

    def _rehearse(self) -> None:
        """Go through every step on throwaway state, so that nothing is left to compile, import or allocate."""
        backend = self._backend
        voxels = self._voxels
        reference = self._plan.reference.volume.data
        self._cleaner(reference)
        self._cleaner(reference / 2)
        noise = backend.upload(np.random.default_rng(0).standard_normal((2 * FEWEST_EXAMPLES, voxels), np.float32))
        self._regions.means(noise[0])
        # The last column is empty, as that of a condition is until it starts.
        design = Design(np.vander(np.arange(len(noise)), 3) * (1, 1, 0), ("a", "b", "c"), ())
        self.model = self._new_model(design, False)
        for index, values in enumerate(noise):
            self.model.add(index, values, values)
        for is_f in {contrast.is_f for contrast in self._plan.design.contrasts}:
            self.estimate(Contrast("tF"[is_f], np.eye(1 + is_f, 3), is_f))
        self.tested()
        if self._plan.classes:
            classifier = Classifier(backend, "ab", voxels)
            detrend = Detrender(1.0)
            for index, values in enumerate(noise):
                classifier.learn(detrend(values), "ab"[index % 2])
            classifier.train()
            classifier.probabilities(noise[0])

    def _stock_pool(self) -> None:
        """Asking a GPU's driver for memory can take longer than a volume may, so leave enough in the job's pool."""
        if self._backend.is_gpu:
            stock = [self._backend.empty(self._voxels) for _ in range(self._detrend.lag + 8)]
            stock.clear()

    def learn(self, values: np.ndarray, condition: str | None) -> bool:
        """Show the classifier a volume of an earlier run. Returns whether it could be aligned."""
        if (cleaned := self._cleaner(values)) is not None:
            self._examples[condition] += 1
            self.classifier.learn(cleaned.features, condition)
        return cleaned is not None

    def add(self, values: np.ndarray, index: int, notes: list[str]) -> str:
        """Put what is found into the history, and return the volume's status."""
        history = self.history
        if history.used[index]:
            history.duplicates += 1
            notes[:] = [f"Volume {index} has been added already, so this one was skipped."]
            return DUPLICATE
        cleaned = self._cleaner(values)
        first_missing = history.highest + 1
        history.repaired += bool(notes)
        if index > first_missing:
            several = f"Volumes {first_missing} to {index - 1} are"
            notes.append(f"{several if index > first_missing + 1 else f'Volume {first_missing} is'} missing.")
        status = UNALIGNED if cleaned is None else LATE if index < history.highest else OK
        history.status[index], history.highest = status, max(history.highest, index)
        if cleaned is None:
            notes.append(f"Volume {index} could not be aligned with the reference, and was left out.")
            return status
        self._later(partial(self.model.add, index, cleaned.smoothed, cleaned.raw))
        history.used[index] = True
        if cleaned.pose is not None:
            history.note_motion(index, parameters(cleaned.pose[None])[0])
        if self.regions:
            history.percent_change[index] = self._regions.percent_change(index, cleaned.smoothed)
        if status == LATE:
            notes.append(f"Volume {index} came after volume {history.highest}. It is in the model at its own time.")
        elif self._plan.classes:
            self._classify(cleaned.features, index, notes)
        return status

    def _classify(self, features: Array, index: int, notes: list[str]) -> None:
        """A volume is either learnt from or labelled. Learning goes on for longer if examples have gone missing."""
        classifier = self.classifier
        detrended = self._detrend(features)
        last = self._plan.train_volumes - 1
        if not classifier.is_trained and index > last and self._may_train(notes):
            classifier.train()
        if classifier.is_trained:
            self.history.probabilities[index] = classifier.probabilities(detrended)
            self._later(partial(classifier.forget_examples, _FORGOTTEN_AT_ONCE))
            return
        condition = self._plan.paradigm.conditions[index]
        self._examples[condition] += 1
        self._later(partial(classifier.learn, features, condition))
        if index == last and self._may_train(notes):
            self._later(classifier.train)

    def has_enough_examples(self) -> bool:
        return all(self._examples[name] >= FEWEST_EXAMPLES for name in self._plan.classes)

    def _may_train(self, notes: list[str]) -> bool:
        if not self.has_enough_examples():
            notes.append("The classifier has too few examples, and goes on learning.")
            return False
        count = sum(self._examples[name] for name in self._plan.classes)
        notes.append(f"The classifier has learnt from {count} volumes.")
        return True

    def tested(self) -> np.ndarray:
        """Which of the mask's voxels can be tested."""
        return self._backend.download(self.model.varying()).copy()

    def estimate(self, contrast: Contrast) -> Estimate | None:
        """The window and the saved result both ask after each volume, so the last answer is kept."""
        count, kept = self._estimates.get(contrast.name, (None, None))
        if count == self.model.count:
            return kept
        if (model := self.model.split(contrast)) is None:
            return None
        backend = self._backend
        varying = self.model.varying().astype(np.float32)
        statistic, effect = self.model.estimates(model, contrast)
        # Constant voxels have diluted their neighbours' smoothed values, which changes only the effect.
        effect /= backend.xp.maximum(self._cleaner.smooth(varying), np.float32(1e-30))
        found = Estimate(model, backend.download(statistic * varying), backend.download(effect * varying))
        self._estimates[contrast.name] = self.model.count, found
        return found
