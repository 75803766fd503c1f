"""From a scan to the measurements that a model is fitted to: their b-values, their scale, and which are used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Progress, cancellable
from napari_medgpu.compute.memory import shortage
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, of_volumes
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri import catalogue
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.scan import b_scaling, gains, shells
from napari_medgpu.dmri.scan.protocol import check_unit, protocol_of, unchecked
from napari_medgpu.dmri.scan.shells import Numbers
from napari_medgpu.dmri.scan.survey import Survey, sample_of
from napari_medgpu.dmri.solvers import kurtosis, tensor
from napari_medgpu.errors import MedGPUError

_LEAST_B = 450  # s/mm^2; a tensor from lower shells alone is mostly noise and perfusion
_TISSUE_DIFFUSIVITY = 0.7e-3  # mm^2/s, in vivo
_TOO_FAR = 1.35  # times a model's highest b-value


@dataclass(frozen=True)
class Selection:
    """The options of `fit` that choose and correct the volumes."""

    shells: Numbers
    drop: Numbers | None
    b_scaling: bool | None
    match_gains: bool

    def names(self, word: str) -> bool:
        return isinstance(self.shells, str) and self.shells.strip().lower() == word


@dataclass(eq=False)
class Measurements:
    table: Gradients | None
    """Of all the scan's volumes, with the b-values that they had."""
    used: np.ndarray
    """The indices of the volumes that are fitted."""
    gains: np.ndarray
    """Of all the scan's volumes."""
    survey: Survey
    """Of the volumes that are fitted, at one gain."""
    is_b_scaled: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def gradients(self) -> Gradients | None:
        """Of the volumes that are fitted."""
        return None if self.table is None else of_volumes(self.table, self.used)

    @property
    def settings(self) -> dict[str, object]:
        """What differs from fitting every volume as it stands."""
        settings: dict[str, object] = {}
        if self.table is not None:
            settings["shells"] = shells.shell_values(self.table.bvals[self.used])
        if len(self.used) < len(self.gains):
            settings["volumes_left_out"] = np.setdiff1d(np.arange(len(self.gains)), self.used).tolist()
        if self.is_b_scaled:
            settings["b_scaling"] = True
        if (self.gains != 1).any():
            settings["gains"] = self.gains.round(6).tolist()
        return settings

    def gathering(
        self, volume: Volume, inside: np.ndarray | None, progress: Progress, *, may_begin: bool
    ) -> Callable[[], Array]:
        """What gives the signals that are fitted, as (measurements, voxels).

        If it `may_begin`, a scan that is in the host's memory is gathered meanwhile.
        """
        gather = partial(self._gather, volume, inside)
        begun = [compute.in_background(gather)] if may_begin and type(volume.data) is np.ndarray else []
        on_gpu = compute.is_cupy(volume.data)  # such an array stays on its caller's stream

        def gathered() -> Array:
            try:
                work = begun.pop().result if begun else gather  # which leaves no hold on the signals here
                return work() if on_gpu else cancellable(work, progress)
            except MemoryError as error:
                raise shortage(f"a float32 copy of the voxels of {volume.name} does not fit", is_gpu=on_gpu) from error

        return gathered

    def _gather(self, volume: Volume, inside: np.ndarray | None) -> Array:
        signals = volume.gather(inside)
        factors = (1 / self.gains[self.used, None]).astype(np.float32)
        if compute.is_cupy(signals):
            with signals.device:
                return self._chosen(signals, compute.array_module(signals).asarray(factors))
        return self._chosen(signals, factors)

    def _chosen(self, signals: Array, factors: Array) -> Array:
        is_unbroken = self.used[-1] - self.used[0] == len(self.used) - 1
        signals = signals[int(self.used[0]) : int(self.used[-1]) + 1] if is_unbroken else signals[self.used]
        with np.errstate(over="ignore"):
            return signals * factors if (self.gains != 1).any() else signals


def measurements_of(
    volume: Volume,
    table: Gradients | None,
    selection: Selection,
    model: str | None,
    parallel: float,
    layout: Layout | None,
    *,
    is_plain: bool,
) -> Measurements:
    """`model` is a built-in model's name, and `parallel` NODDI's diffusivity. Models with axes may lack a `layout` yet.

    In a plain scan, the volumes differ by nothing but their gradients.
    """
    has_axes = layout is None or bool(layout.axes)
    matches_gains = selection.match_gains and is_plain and (layout is None or layout.is_directional)
    kept = shells.not_dropped(selection.drop, volume.n_frames, volume.name)
    is_named = not (selection.names("auto") or selection.names("all"))
    if table is None and is_named:
        raise MedGPUError("shells is an option only of models that use a scan's gradients. Use drop instead.")
    values = sample_of(volume, int(kept[0 if table is None else table.bvals[kept].argmin()]))
    found = Measurements(table, kept, np.ones(volume.n_frames), Survey(values[kept], None))
    if table is None:
        return found

    if b_scaling.has_lengths(of_volumes(table, kept)):
        table = found.table = _with_true_b(found, table, selection.b_scaling, volume.name)
    if is_named:
        found.used = kept = kept[shells.in_named_shells(selection.shells, table.bvals[kept], volume.name)]
    if layout is None or not layout.takes_any_shape:
        kept = _keep_linear(found, table, model or (layout.name if layout else ""), layout, volume.name)
    if has_axes:
        protocol_of(of_volumes(table, kept), volume.name)
    elif model:
        check_unit(of_volumes(table, kept), volume.name)
    found.survey = Survey(values[kept], of_volumes(table, kept) if is_plain else None)
    if matches_gains:
        _match_gains(found, volume.name)
    if selection.names("auto") and model:
        is_chosen = where_it_holds(model, parallel, of_volumes(table, kept))
        found.used = kept[is_chosen]
        found.survey = found.survey.of_volumes(is_chosen)
        _check_reach(found, model, volume.name)
    if matches_gains and shells.has_one_encoding(of_volumes(table, found.used)):
        gains.refuse_impossible_decay(found.survey, volume.name)
    return found


def _keep_linear(found: Measurements, table: Gradients, model: str, layout: Layout | None, scan: str) -> np.ndarray:
    """Leave out the volumes whose encoding a model does not describe. One of b alone describes any single shape."""
    shapes = table.b_delta[found.used]
    is_weighted = table.bvals[found.used] > HIGHEST_REFERENCE_B
    is_other = is_weighted & (shapes != 1)
    is_of_b_alone = layout is not None and not (layout.uses_gradient or layout.uses_encoding)
    if not is_other.any() or (is_of_b_alone and np.ptp(shapes[is_weighted]) == 0):
        return found.used
    if (is_other == is_weighted).all():
        raise MedGPUError(
            f"{model} needs linear encoding, and {scan} has only planar or spherical. Fit a model that takes any "
            "b-tensor: smt, standard, or your own with model.b_delta."
        )
    found.warnings.append(f"{is_other.sum()} volumes were left out, since {model} holds only for linear encoding.")
    found.used = found.used[~is_other]
    return found.used


def where_it_holds(model: str, parallel: float, gradients: Gradients) -> np.ndarray:
    """Whether a built-in model uses each volume by default."""
    tests: dict[str, Callable[[Gradients], bool]] = {
        "tensor": _has_a_tensor,
        "kurtosis": lambda part: _has_a_tensor(part) and _has_kurtosis(part, gradients),
        "noddi": _has_two_shells,
        "free-water": _has_two_shells,
    }
    if model not in tests:
        return np.ones(len(gradients), bool)
    limits = {"tensor": tensor.HIGHEST_B, "kurtosis": kurtosis.HIGHEST_B, "free-water": tensor.HIGHEST_B}
    highest = limits.get(model) or catalogue.highest_noddi_b(parallel) / shells.JITTER
    return shells.in_lowest_shells(gradients.bvals, highest, lambda chosen: tests[model](of_volumes(gradients, chosen)))


def _has_a_tensor(gradients: Gradients) -> bool:
    try:
        protocol_of(gradients, "")
        protocol_of(of_volumes(gradients, (gradients.bvals <= HIGHEST_REFERENCE_B) | (gradients.bvals >= _LEAST_B)), "")
    except (MedGPUError, ValueError):  # the second for a table that has no volume left
        return False
    return True


def _has_two_shells(gradients: Gradients) -> bool:
    return _has_a_tensor(gradients) and not unchecked(gradients).is_single_shell


def _has_kurtosis(part: Gradients, whole: Gradients) -> bool:
    """With few volumes, noise lowers the mean kurtosis by more than a shell that is a little too high does."""
    could_add = (whole.bvals > part.bvals.max()) & (whole.bvals <= _TOO_FAR * kurtosis.HIGHEST_B)
    is_few = np.count_nonzero(part.bvals > HIGHEST_REFERENCE_B) < kurtosis.ENOUGH_VOLUMES
    return kurtosis.is_determined_by(unchecked(part)) and not (is_few and could_add.any())


def _with_true_b(found: Measurements, table: Gradients, asked: bool | None, scan: str) -> Gradients:
    kept = of_volumes(table, found.used)
    found.is_b_scaled = (
        b_scaling.lengths_hold_b(Survey(found.survey.values, kept), kept, scan) if asked is None else asked
    )
    lengths = kept.lengths[kept.bvals > HIGHEST_REFERENCE_B]
    done = "Each b-value was multiplied by the squared length" if found.is_b_scaled else "The b-values were kept"
    found.warnings.append(f"The gradient vectors have lengths from {lengths.min():.3g} to {lengths.max():.3g}. {done}.")
    return b_scaling.scaled(table) if found.is_b_scaled else b_scaling.normalised(table)


def _match_gains(found: Measurements, scan: str) -> None:
    factors = gains.gains_of(found.survey, found.used, scan)
    if (factors == 1).all():
        return
    found.survey = found.survey.scaled(factors)
    found.gains = factors[np.maximum(np.searchsorted(found.used, np.arange(len(found.gains)), "right") - 1, 0)]
    firsts = [0, *(1 + np.flatnonzero(np.diff(factors)))]
    series = ", ".join(f"{factors[first]:.3g} from volume {found.used[first]}" for first in firsts)
    found.warnings.append(
        f"The scan is joined from series of different gains: {series} (counting from 0). Each was divided by its gain."
    )


def _check_reach(found: Measurements, model: str, scan: str) -> None:
    """A scan may lack the shells where a model holds. In fixed tissue, which diffuses slowly, it holds further."""
    limit = {"tensor": tensor.HIGHEST_B, "kurtosis": kurtosis.HIGHEST_B}.get(model)
    survey = found.survey
    assert survey.gradients is not None
    bvals = survey.gradients.bvals
    if model == "free-water" and bvals.max() > tensor.HIGHEST_B * shells.JITTER:
        found.warnings.append(
            f"The fit needs b up to {bvals.max():.0f} for its two shells. Beyond {tensor.HIGHEST_B:g} the kurtosis of "
            "living tissue passes for free water, so compare fiso only with the same protocol's."
        )
    if limit is None or bvals.max() <= limit * shells.JITTER:
        return
    if model == "tensor":
        found.warnings.append(
            f"The scan has too few volumes up to b = {limit:g}, so the tensor is that of b up to {bvals.max():.0f}. "
            "In living tissue its diffusivities are lower than at b = 1000: compare them only with the same protocol's."
        )
    elif bvals.max() > _TOO_FAR * limit * max(1, _TISSUE_DIFFUSIVITY / _diffusivity(survey)):
        raise MedGPUError(
            f"Kurtosis holds up to b = {limit:g}, and {scan} has too few shells there (it has {shells.listed(bvals)}). "
            "Fit the tensor or NODDI instead or, to fit all the same, give shells='all' (--shells all)."
        )


def _diffusivity(survey: Survey) -> float:
    """The object's apparent diffusivity between its two lowest shells, in mm^2/s."""
    assert survey.gradients is not None
    bvals = survey.gradients.bvals
    first, second = shells.shells_of(bvals)[:2]
    if not survey.bright.size or not survey.levels[first].mean() > survey.levels[second].mean() > 0:
        return _TISSUE_DIFFUSIVITY
    fall = np.log(survey.levels[first].mean() / survey.levels[second].mean())
    return float(fall / (bvals[second].mean() - bvals[first].mean()))
