"""`fmri.RealTimeSession`."""

import threading
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.core.operator import checked
from napari_medgpu.core.result import Record, Result
from napari_medgpu.core.types import (
    Image,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_choice, check_count
from napari_medgpu.fmri.options import Drift, Events, HeadRadius, HighPass, RepetitionTime, Response
from napari_medgpu.fmri.realtime.collector import shorten_collections
from napari_medgpu.fmri.realtime.device_thread import DeviceThread
from napari_medgpu.fmri.realtime.history import DUPLICATE
from napari_medgpu.fmri.realtime.options import (
    Classes,
    Delay,
    LiveContrast,
    Motion,
    NoiseModel,
    Region,
    Smoothing,
    TrainEvents,
    TrainRuns,
    TrainSeconds,
    Volumes,
    Voxels,
)
from napari_medgpu.fmri.realtime.pipeline import Pipeline
from napari_medgpu.fmri.realtime.plan import make_plan
from napari_medgpu.fmri.realtime.report import Snapshot, report
from napari_medgpu.fmri.realtime.threshold import threshold_for
from napari_medgpu.fmri.subject.design import Recipe
from napari_medgpu.io import as_volume
from napari_medgpu.stats.analysis import Contrast


class RealTimeSession:
    """Analyse a run one volume at a time, as the scanner delivers it, for live maps and neurofeedback.

    Each volume is aligned, smoothed and added to a linear model, at a cost that does not grow with the run. Making a
    session takes some seconds, since all is compiled and rehearsed before the first volume. Any thread may call it.
    Close it, or use it in a ``with`` block, to free the device.

    The options are those of `follow_scan`. `reference` fixes the grid, and motion is corrected to it: the run's first
    volume, or one taken just before. Of a 4D image, such as an earlier run, the middle volume is used. It is not itself
    added. `callback` is called within `add`, and `progress` while the earlier runs are learnt.

    Attributes
    ----------
    tr, fwhm, head_radius : float
    contrasts, regions, classes : tuple of str
        The names that `statistic` takes, and the keys of a volume's ``percent_change`` and ``probabilities``.
    count : int
        How many volumes are in the model.

    References
    ----------
    Eklund et al. 2009, doi 10.1007/978-3-642-04268-3_123.

    Examples
    --------
    >>> bold = np.random.default_rng(0).normal(1000, 5, (60, 4, 8, 8))
    >>> bold[:, 2, 4, 4] += 30 * ((np.arange(60) - 3) % 20 >= 10)
    >>> with RealTimeSession(bold[0], "rest 20, task 20", tr=2, motion=False, fwhm=0, device="cpu") as session:
    ...     for volume in bold:
    ...         values = session.add(volume)
    >>> values["time"], values["condition"]
    (118.0, 'task')
    >>> np.argwhere(session.result()["t"].data > 6).tolist()
    [[2, 4, 4]]
    """

    @checked
    def __init__(
        self,
        reference: Image,
        events: Events = None,
        contrast: LiveContrast = None,
        *,
        tr: RepetitionTime = None,
        n_volumes: Volumes = None,
        mask: Voxels = None,
        motion: Motion = True,
        head_radius: HeadRadius = None,
        fwhm: Smoothing = None,
        hrf: Response = "spm",
        drift: Drift = "cubic",
        high_pass: HighPass = 0.01,
        noise_model: NoiseModel = "ar",
        region: Region = None,
        delay: Delay = 4.0,
        classify: Classes = None,
        train_seconds: TrainSeconds = None,
        train_runs: TrainRuns = None,
        train_events: TrainEvents = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
        device: str = "auto",
        progress: ProgressCallback | None = None,
    ) -> None:
        if not (callback is None or callable(callback)):
            raise MedGPUError(f"callback must be a function that takes a volume's values, not {callback!r}.")
        self._record = Record("fmri.RealTimeSession")
        self._callback = callback
        self._lock = threading.Lock()
        self._plan = plan = make_plan(
            *(reference, events, contrast, self._record.warnings),
            tr=tr,
            n_volumes=n_volumes,
            mask=mask,
            motion=motion,
            fwhm=fwhm,
            head_radius=head_radius,
            noise_model=noise_model,
            recipe=Recipe(hrf=hrf, drift=drift, high_pass=high_pass),
            region=region,
            delay=delay,
            classify=classify,
            train_seconds=train_seconds,
            train_runs=train_runs,
            train_events=train_events,
        )
        self._device = DeviceThread(device)
        try:
            pipeline = self._device.run(Pipeline, self._device.backend, plan, self._device.idle_tasks)
            self._learn_earlier_runs(pipeline, progress)
        except BaseException:
            self._device.close()
            raise
        self._state: Pipeline | Snapshot = pipeline
        self.tr = plan.paradigm.timing.tr
        self.count = 0
        self.contrasts = tuple(each.name for each in plan.design.contrasts)
        self.fwhm = plan.fwhm
        self.head_radius = plan.head_radius
        self.regions = pipeline.regions
        self.classes = plan.classes
        self._release_collector = shorten_collections(self)

    def _learn_earlier_runs(self, pipeline: Pipeline, progress: ProgressCallback | None) -> None:
        plan = self._plan
        run = self._device.run
        counter = Progress(progress, sum(bold.n_frames for bold, _ in plan.train_runs) + 1)
        while plan.train_runs:
            bold, paradigm = plan.train_runs.pop(0)
            lost = 0
            for frame, condition in zip(bold.data, paradigm.conditions, strict=True):
                lost += not run(pipeline.learn, plan.reference.conformed(bold.with_data(frame), []), condition)
                counter.advance(1)
            if lost:
                self._record.warn(f"{lost} volumes of {bold.name} could not be aligned, and were not learnt from.")
            run(pipeline.classifier.end_run)
        if plan.classes and not plan.train_volumes:
            if not pipeline.has_enough_examples():
                raise MedGPUError(
                    "Too few volumes of train_runs could be aligned with the reference. Is it their head?"
                )
            run(pipeline.classifier.train)
            run(pipeline.classifier.forget_examples)
        counter.finish()

    def add(self, volume: Image, index: int | None = None) -> dict[str, Any]:
        """Analyse one volume, and return its values, which JSON can hold. The callback is given them too.

        Parameters
        ----------
        volume : Volume, file name, nibabel image, or array in the order (z, y, x)
            One on another grid raises a `MedGPUError`, and leaves the session as it was.
        index : int, optional
            Its place in the run, from 0, which sets its time. By default it follows the highest so far. Volumes may
            come in any order, and with gaps.

        Returns
        -------
        dict
            ``index``, ``time``, ``status``, ``notes``, ``condition``, ``motion``, ``framewise_displacement``,
            ``percent_change``, ``state``, ``probabilities`` and ``latency_ms``. What is not known is None. The status
            is "ok", "late" (in the model, but not classified), or "duplicate" or "unaligned" (both left out).
        """
        started = time.perf_counter()
        notes: list[str] = []
        data = self._plan.reference.conformed(as_volume(volume, "The volume"), notes)
        with self._lock:
            if isinstance(pipeline := self._state, Snapshot):
                raise MedGPUError("The session is closed. Make a new one to add more volumes.")
            history = pipeline.history
            index = self._checked(history.highest + 1 if index is None else index)
            status = self._device.run(pipeline.add, data, index, notes)
            self.count = int(np.count_nonzero(history.used))
            values = history.values(index, status, notes)
            values["latency_ms"] = round(1000 * (time.perf_counter() - started), 3)
            if status != DUPLICATE:
                history.latency_ms[index] = values["latency_ms"]
        if self._callback is not None:
            self._callback(values)
        return values

    def _checked(self, index: object) -> int:
        number = check_count("index", index, least=0)
        planned = self._plan.paradigm.timing.volumes
        if number >= planned:
            raise MedGPUError(f"Volume {number} lies beyond the run's {planned:,} volumes. Give a larger n_volumes.")
        return number

    def statistic(self, contrast: str | None = None) -> Volume | None:
        """The t or F map so far of one of `contrasts`, by default the first; None while it cannot be estimated."""
        if (chosen := self._contrast(contrast)) is None:
            return None
        with self._lock:
            state = self._state
            found = (
                state.estimates[chosen.name]
                if isinstance(state, Snapshot)
                else self._device.run(state.estimate, chosen)
            )
        if found is None:
            return None
        return self._plan.reference.volume.scatter(found.statistic, self._plan.mask, "tF"[chosen.is_f])

    def threshold(self, contrast: str | None = None) -> float | None:
        """The threshold for `statistic`, of either sign. It holds the family-wise error of the whole run at 5%."""
        if (chosen := self._contrast(contrast)) is None:
            return None
        with self._lock:
            if isinstance(state := self._state, Snapshot):
                found = state.estimates[chosen.name]
                model = None if found is None else found.model
                tested = state.tested
            else:
                tested = self._device.run(state.tested)
                model = self._device.run(state.model.split, chosen)
        return None if model is None else threshold_for(self._plan, model, int(np.count_nonzero(tested)))

    def _contrast(self, name: str | None) -> Contrast | None:
        check_choice("contrast", name, [*self.contrasts, None])
        return next((each for each in self._plan.design.contrasts if name in (None, each.name)), None)

    def result(self) -> Result:
        """All that has been found so far, also after `close`.

        Returns
        -------
        Result
            The maps ``t`` (or ``F``) and ``effect`` of each contrast that can be estimated, named as in `subject_test`,
            and ``mask``. The tables ``volumes``, ``motion`` and ``design`` have a row for each index.
        """
        with self._lock:
            snapshot = self._snapshot()
        return report(self._record, self._plan, snapshot, self._device.backend.description)

    def _snapshot(self) -> Snapshot:
        state = self._state
        return state if isinstance(state, Snapshot) else self._device.run(Snapshot.of, state, self._plan)

    def close(self) -> None:
        """Free the device. The maps and tables stay as they are; if there is no memory for them, it stays open."""
        with self._lock:
            self._release_collector()
            self._state = self._snapshot()
            self._device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def warm_up(device: str) -> None:
    """Compile and import what a session needs, for when its reference is still to come."""
    z, y, x = np.ogrid[-5:5, -8:8, -8:8]
    toy = np.exp(-(z**2) / 6 - y**2 / 8 - x**2 / 16)
    options: dict[str, Any] = {"tr": 2, "n_volumes": 40, "fwhm": 2, "classify": "task, rest", "train_seconds": 40}
    with RealTimeSession(toy, "rest 10, task 10", region=toy > 0.5, device=device, **options) as session:
        session.add(toy)
    session.result()
