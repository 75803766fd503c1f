"""`fmri.preprocess`: its options, its checks and the order of its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Number
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.markers import (
    Between,
    Flag,
    Label,
    Not,
    OfScan,
    Rare,
    When,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.types import (
    Device,
    FileName,
    Image,
    Mask,
    Reporter,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA
from napari_medgpu.filters.head_size import head_radius_for
from napari_medgpu.filters.trends import TREND_DEGREE
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.fmri.options import HeadRadius, RepetitionTime, Width
from napari_medgpu.fmri.preprocessing import slice_timing
from napari_medgpu.fmri.preprocessing import steps as do
from napari_medgpu.fmri.preprocessing.history import OPERATOR, done_already, missing_fwhm, with_steps
from napari_medgpu.fmri.preprocessing.series import PASS, Series
from napari_medgpu.fmri.preprocessing.slice_timing import SliceOrder
from napari_medgpu.fmri.preprocessing.visits import Visit, check_reference, is_near
from napari_medgpu.fmri.preprocessing.warping import Warp, checked_target
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.formats.headers import LONGEST_TR
from napari_medgpu.register.rigid.motion import FEWEST_SLICES, MotionCorrector, check_alignable, cleared_by_mask
from napari_medgpu.register.rigid.poses import displacement_summary, motion_table

STEPS = ("slice-timing", "motion", "smooth", "detrend")
_LEAST_MEAN = 0.5  # of a volume's magnitude; a run's mean is about as bright as its volumes, unless it was removed


_STEP_TITLES = {"slice-timing": "slice timing", "smooth": "smoothing", "detrend": "detrending"}
_ORDER_TITLES = {
    None: "from the sidecar",
    "interleaved": "interleaved: 0, 2, … 1, 3, …",
    "interleaved-from-second": "interleaved: 1, 3, … 0, 2, …",
    "interleaved-descending": "interleaved, descending",
    "interleaved-siemens": "interleaved, as Siemens does",
}


def _rehearsals() -> list[dict[str, Any]]:
    return [{"bold": phantom.head(8, tr=2), "slice_order": "ascending"}]


@operator(
    OPERATOR,
    command="preprocess",
    image="preproc",
    gives=("mask", "motion"),
    suffix="bold",
    revision=3,
    rehearsals=_rehearsals,
)
def preprocess(
    bold: Annotated[Image, Label("Raw run")],
    *,
    tr: RepetitionTime = None,
    steps: Annotated[Sequence[str] | None, kinds.Several(STEPS), Label(titles=_STEP_TITLES)] = None,
    slice_order: Annotated[
        SliceOrder | None,
        When(steps="slice-timing"),
        OfScan,
        Flag("--slice-order", "ORDER"),
        Label(titles=_ORDER_TITLES),
    ] = None,
    multiband: Annotated[int, When(slice_order=Not(None)), OfScan] = 1,
    reference: Annotated[
        int | Image | None,
        kinds.ImageOrNumber(),
        When(steps="motion"),
        OfScan,
        Rare,
        Flag("--reference", "N|FILE"),
        Label(empty="the middle volume"),
    ] = None,
    dummies: Annotated[int, Between(0), OfScan, Rare, Label("Dummy volumes")] = 0,
    transform: Annotated[
        Transform | Result | FileName | Sequence[Transform | Result | FileName] | None,
        kinds.TransformFiles(),
        OfScan,
        Rare,
    ] = None,
    like: Annotated[Image | None, Rare, Label("Onto the grid of", {None: "the fixed image"})] = None,
    fwhm: Annotated[Width, When(steps="smooth")] = None,
    head_radius: Annotated[HeadRadius, When(steps="motion")] = None,
    mask: Annotated[Mask, kinds.MaskFile(finds_brain=True), Rare] = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Correct a run's slice timing and head motion, smooth it, remove its drift, and find the brain.

    The run remembers its steps, so the subject test does not repeat them.

    Parameters
    ----------
    bold
        A 4D fMRI run. The voxels of a plain array count as 1 mm.
    steps
        Which to do; they are done in this order. By default all that the run has not had.
    slice_order
        ascending, descending, interleaved (0, 2, ..., 1, 3, ...), interleaved-descending (the same from the last
        slice), interleaved-from-second (1, 3, ..., 0, 2, ...) or interleaved-siemens (from the second if the number is
        even). By default the sidecar's slice times are used; without any, the step is skipped.
    multiband
        With a slice order, how many slices were acquired at once.
    reference
        The volume that the others are aligned with, counted from 0. By default the middle one. An EPI image takes
        its place, and of a 4D one the middle volume: give the first run, to align a later one with it. If it is from
        another visit, the run is put on its grid.
    dummies
        How many volumes at the start were taken before the signal had settled. They stay in the run, but have no
        part in the others' slice timing, and detrending replaces them. Give each a confound in the model.
    transform
        Carry the run through this too, in the same interpolation as its motion. It starts from the reference volume.
        Give several in order, such as those of unwarp, of the EPI to the T1 and of the T1 to a template.
    like
        With a transform, an image whose grid is wanted. By default the transform's fixed image.
    fwhm
        The width of the smoothing. By default what the run lacks of 6 mm, or of two voxels for a small head.
    mask
        Takes the place of the automatic mask, here and in a later subject test. Smoothing then uses only its voxels,
        and sets the others to 0. So does a transform, if the mask is on the new grid.

    Returns
    -------
    Result
        The maps ``bold`` and ``mask``, and the table ``motion`` with fMRIPrep's column names.

    References
    ----------
    Eklund, Andersson and Knutsson 2010, doi 10.1109/ICASSP.2010.5495134, on registration by local phase.

    Examples
    --------
    >>> z, y, x = np.ogrid[-12:12, -16:16, -16:16]
    >>> run = np.stack([np.exp(-(z**2 / 20 + y**2 / 60 + (x - shift) ** 2 / 40)) for shift in (0, 1.5)])
    >>> result = preprocess(run, steps=["motion"], reference=0, device="cpu")
    >>> result.tables["motion"]["trans_x"].round(2).tolist()
    [0.0, 1.5]
    """
    record = Record(OPERATOR)
    volume = as_volume(bold, "bold")
    volume.require_frames(2, "preprocessing", "Choose an fMRI run.")
    steps = _remaining_steps(volume, reference is not None, record) if steps is None else steps
    fwhm = _width(volume, fwhm, "smooth" in steps, record)
    head_radius = head_radius_for(volume, head_radius)
    tr = _repetition_time(volume, tr, record)
    number, other = _reference(volume, reference)
    is_on_own_grid = other is None or _shares_grid(other, volume)
    grid = volume if other is None or is_on_own_grid or "motion" not in steps else other
    onward, grid = _onward(volume, transform, like, grid, other is not None)
    check_count("dummies", dummies, 0, volume.n_frames - 1)
    mask = None if mask is None else as_volume(mask, "given")
    mask_grid = grid if mask is None or _shares_grid(mask, grid) else volume
    given_mask = as_mask(mask, mask_grid)
    chosen = volume.remembered_mask if given_mask is None else given_mask
    times = _slice_times(volume, tr, slice_order, multiband, record) if "slice-timing" in steps else None
    skipped = {"slice-timing": times is None, "smooth": fwhm == 0}
    steps = [step for step in steps if not skipped.get(step)]
    if "detrend" in steps:
        volume.require_frames(TREND_DEGREE + 2, "removing a cubic trend", "Leave that step out.")
    if "motion" in steps:
        check_alignable(volume.grid_shape, volume.name)
    if not volume.placed and {"motion", "smooth"} & set(steps):
        record.warn(f"{volume.name} has no voxel size, so 1 mm is assumed. Give it as mg.Volume(data, affine).")

    announce(progress, ["bold", "mask"], ["motion"] if "motion" in steps else [])
    passes = len(steps) + ("motion" in steps or onward is not None) + (chosen is None) + 2 * (dummies > 0)
    timing: dict[str, Any] = {"tr": tr}
    summary: dict[str, Any] = {}
    tables = {}
    visit: Visit | Warp | None = None
    poses = np.tile(np.eye(4), (volume.n_frames, 1, 1))
    data = compute.empty_beside(volume.data, np.float32)  # first, since the budget comes from what is left
    with compute.on(device) as backend:
        counter = Progress(progress, PASS * (1 + passes))
        series = Series(backend, volume.data, data, counter)
        usable = _repair(series, volume.name, record)
        if volume.covered is not None:
            usable &= volume.covered
        if dummies:  # slice timing would spread their brightness
            unsteady = np.stack([series.volume(at) for at in range(dummies)])
            do.replace_first(series, np.stack([series.volume(dummies)] * dummies))
        if "motion" in steps:  # measured first, since interpolating in time would blur a sudden movement
            corrector, poses, failed, visit = _measure_motion(series, volume, number, other, is_on_own_grid)
            tables["motion"] = motion_table(poses, head_radius)
            summary |= displacement_summary(tables["motion"])
            _warn_of_motion(len(poses), failed, corrector.in_plane, volume.name, record)
        if times is not None and tr is not None:
            summary["start_time"] = volume.offset_in_frame + slice_timing.middle(times)
            timing |= {"slice_times": None, "start_time": summary["start_time"]}
            do.shift_slices(series, slice_timing.slice_axis(volume), (slice_timing.middle(times) - times) / tr)
        if dummies and "detrend" not in steps:
            do.replace_first(series, unsteady)
        if onward is not None:
            visit = Warp(backend, volume, onward, grid, given_mask if mask_grid is grid else None)
            if times is None and volume.slice_times:  # which mean nothing on the new grid
                timing["start_time"] = volume.offset_in_frame + slice_timing.middle(volume.slice_times)
        if visit is None:
            in_view = do.undo_motion(series, corrector, poses) if "motion" in steps else np.ones_like(usable)
        else:
            data = _empty_run(data, grid)
            in_view = visit.undo_motion(series, poses, data)
            usable = visit.carried(usable)
            if chosen is not None and (mask is None or mask_grid is not grid):
                chosen = visit.carried(chosen)
        if isinstance(visit, Visit):
            summary["reference_quality"] = round(visit.quality, 3)
            if visit.is_doubtful:
                record.warn(f"{volume.name} matches the reference only weakly. Look at the two before going on.")
        brain = _find_brain(series, grid, record) if chosen is None else chosen
        if "smooth" in steps:
            contributing = None if given_mask is None and usable.all() else usable & (mask is None or brain)
            do.smooth(series, fwhm / FWHM_PER_SIGMA / grid.spacing_mm, contributing)
        if "detrend" in steps:
            do.detrend(series)
        series.finish()
    counter.finish()

    if lost := np.count_nonzero(brain & usable & ~in_view):
        record.warn(f"{lost:,} voxels of the brain moved out of the field of view, and are left out of the mask.")
    brain = brain & usable & in_view
    if not brain.any():
        record.warn(f"No brain was found in {volume.name}, so the mask is empty. Give a mask.")
    processed = volume.with_data(data, name="bold", filtered=(record.operator, volume.name), notes=(), **timing)
    if visit is not None:
        processed = visit.placed(processed)
    is_masked = given_mask is not None and ("smooth" in steps or (onward is not None and mask_grid is grid))
    processed = with_steps(processed, steps, fwhm, is_masked).knowing(frames="time")
    covered = brain if is_masked else usable & in_view
    if not covered.all():
        processed = processed.knowing(covered=covered)
    if chosen is not None:
        processed = processed.knowing(mask=brain)
    settings: dict[str, Any] = {"tr": tr, "steps": steps}
    settings |= {"reference": number if other is None else other.name, "fwhm": fwhm, "head_radius": head_radius}
    result = record.result(
        volume,
        [
            Map(processed, "image", "The preprocessed run", primary=True),
            Map((volume if visit is None else processed).map_of(brain.astype(np.uint8), "mask"), "labels", "The brain"),
        ],
        device=backend.description,
        settings=settings,
        summary=summary | {"voxels_in_mask": int(brain.sum())},
        tables=tables,
        mask=brain,
    )
    return result if visit is None else replace(result, mask=processed.map_of(brain.astype(np.uint8), "mask"))


def _onward(
    volume: Volume, transform: Any, like: Any, grid: Volume, has_other_reference: bool
) -> tuple[Transform | None, Volume]:
    """The transform into another space, if there is one, and the image whose grid the run ends on."""
    if transform is None:
        if like is not None:
            raise MedGPUError("like goes with a transform. Give one, or leave it out.")
        return None, grid
    if has_other_reference:
        raise MedGPUError("A transform starts from one of the run's own volumes. Give its number as the reference.")
    return checked_target(volume, transform, like)


def _remaining_steps(volume: Volume, has_reference: bool, record: Record) -> list[str]:
    """The steps that the run has not had. A run is always aligned with a reference that is given."""
    done = [step for step in done_already(volume.known) if not (step == "motion" and has_reference)]
    if done:
        record.warn(f"Skipped, since {volume.name} has had it already: {', '.join(done)}. Name a step to repeat it.")
    return [step for step in STEPS if step not in done]


def _width(volume: Volume, fwhm: float | None, is_wanted: bool, record: Record) -> float:
    if fwhm is not None:
        return fwhm
    missing = missing_fwhm(volume)
    if is_wanted and volume.known.steps("smoothed"):
        added = f"only {missing:.2g} mm was added" if missing else "it was not smoothed again"
        record.warn(f"{volume.name} has been smoothed already, so {added}. Give fwhm to smooth by another width.")
    return missing


def _find_brain(series: Series, volume: Volume, record: Record) -> np.ndarray:
    """By its brightness, or as the voxels that vary if the run's mean has been removed."""
    mean = do.mean_volume(series)
    first = series.volume(0)
    if np.abs(mean).mean(dtype=np.float64) >= _LEAST_MEAN * np.abs(first).mean(dtype=np.float64):
        return brain_in(mean, volume)
    record.warn(f"The mean of {volume.name} has been removed, so the mask holds every voxel that varies.")
    return np.asarray(first != mean)


def _reference(volume: Volume, given: Any) -> tuple[int | None, Volume | None]:
    """The number of one of the run's volumes, or else another image, finite and if possible in its voxel order."""
    if given is None:
        return volume.n_frames // 2, None
    if isinstance(given, Number):
        return check_count("reference", given, 0, volume.n_frames - 1), None
    other = as_volume(given, "reference")
    if other.ndim == 4:
        other = other.with_data(other.data[other.n_frames // 2])
    grid = volume if _shares_grid(other, volume) else other
    if grid is other:
        check_reference(volume, other)
    values = compute.to_host(other.data_on_grid_of(grid))
    return None, grid.map_of(np.where(abs(values) <= LARGEST_VALUE, values, 0).astype(np.float32), other.name)


def _shares_grid(image: Volume, other: Volume) -> bool:
    try:
        image.data_on_grid_of(other)
    except MedGPUError:
        return False
    return True


def _measure_motion(
    series: Series, volume: Volume, number: int | None, other: Volume | None, is_on_own_grid: bool
) -> tuple[MotionCorrector, np.ndarray, np.ndarray, Visit | None]:
    """The corrector, the poses and the volumes that failed; and for a reference from another visit, the fit to it.

    Such a reference is on another grid, or too far away to follow. Motion is then measured from the middle volume.
    """
    middle = volume.n_frames // 2
    cleared = cleared_by_mask([series.volume(at) for at in (middle, 0, volume.n_frames - 1)])

    def measured(still: np.ndarray, name: str, own: int | None) -> tuple[MotionCorrector, np.ndarray, np.ndarray]:
        corrector = MotionCorrector(series.backend, still, volume.affine, name, cleared)
        series.reserved += corrector.nbytes
        return corrector, *do.estimate_motion(series, corrector, own)

    visit = None
    if other is not None:
        if is_on_own_grid:
            corrector, poses, failed = measured(other.data, f"The reference {other.name}", None)
            if 2 * len(failed) <= volume.n_frames and is_near(poses[middle]):
                return corrector, poses, failed, None
            series.reserved -= corrector.nbytes
            del corrector
        visit = Visit(series.backend, volume, series.volume(middle), other)
    number = middle if number is None else number
    return *measured(series.volume(number), f"Volume {number} of {volume.name}", number), visit


def _empty_run(like: compute.Array, grid: Volume) -> compute.Array:
    shape = (len(like), *(1, *grid.grid_shape)[-3:])
    return compute.empty_beside(compute.array_module(like).broadcast_to(like[:1, :1, :1, :1], shape), np.float32)


def _repetition_time(volume: Volume, tr: float | None, record: Record) -> float | None:
    seconds = volume.tr if tr is None else tr
    if seconds is not None and seconds > LONGEST_TR:
        raise MedGPUError(f"A TR of {seconds:g} s is not believable. Is it in ms? Give tr in seconds.")
    if seconds and volume.tr and not math.isclose(seconds, volume.tr, rel_tol=1e-3):
        record.warn(f"The TR is taken as {seconds:g} s, as given; {volume.name} itself says {volume.tr:g} s.")
    return seconds


def _slice_times(
    volume: Volume, tr: float | None, order: str | None, multiband: int, record: Record
) -> np.ndarray | None:
    """None, with a warning, where there is nothing to correct them by."""
    if volume.known.steps("slice-time-corrected") or (volume.slice_times is None and volume.start_time is not None):
        record.warn(f"Slice timing was skipped: that of {volume.name} has been corrected already.")
        return None
    if order is None and multiband > 1:
        raise MedGPUError("multiband goes with a named slice order. Name one, or leave it out to use the sidecar.")
    if order is None and volume.slice_times is None:
        record.warn(
            f"Slice timing was skipped: the slice times of {volume.name} are unknown. "
            "Give SliceTiming in its sidecar, or name the slice order."
        )
        return None
    if tr is None:
        raise MedGPUError(f"The TR of {volume.name} is unknown, and slice timing needs it. Give tr in seconds.")
    if order is None:
        return slice_timing.checked_times(volume, tr)
    times = slice_timing.named_times(order, multiband, volume.grid_shape[slice_timing.slice_axis(volume)], tr)
    own = volume.slice_times
    if own is not None and (len(own) != len(times) or not np.allclose(own, times, atol=0.02 * tr)):
        record.warn(f"The slice order is taken as {order}, as given; the slice times of {volume.name} differ from it.")
    return times


def _repair(series: Series, name: str, record: Record) -> np.ndarray:
    """Fill in missing values, and return the voxels that have any of their own."""
    if not series.missing:
        return np.ones(series.grid_shape, bool)
    if series.missing == series.frames * series.voxels:
        raise MedGPUError(f"Every voxel of {name} is NaN or infinite. Check the image.")
    record.warn(
        f"{series.missing:,} values of {name} are NaN or infinite. Each was given the mean of its voxel; "
        "a voxel with no other values became 0, and is left out of the mask."
    )
    return do.fill_missing(series)


def _warn_of_motion(volumes: int, failed: np.ndarray, in_plane: bool, name: str, record: Record) -> None:
    if in_plane:
        record.warn(f"{name} has fewer than {FEWEST_SLICES} slices, so only motion within their plane was corrected.")
    if len(failed):
        listed = ", ".join(map(str, failed[:10])) + (", ..." if len(failed) > 10 else "")
        record.warn(
            f"{len(failed)} of the {volumes} volumes of {name} could not be aligned with the reference ({listed}; "
            "counted from 0), and were given the motion of the nearest that could. Look at them, and at the reference."
        )
