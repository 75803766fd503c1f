"""`dmri.preprocess`: its options, its checks and its result."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, in_fsl_frame
from napari_medgpu.core.markers import Above, Between, Label, OfScan, Rare, Unit, When
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import Device, Image, Mask, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing import plan, report
from napari_medgpu.dmri.preprocessing.acquisition import (
    axes_of,
    handed_on,
    letter_of,
    unringing_caveat,
    with_what_was_handed_on,
)
from napari_medgpu.dmri.preprocessing.job import Job
from napari_medgpu.dmri.preprocessing.plan import OPERATOR, STEPS
from napari_medgpu.dmri.preprocessing.sequence import Findings, load_kernels, run_steps, work_of
from napari_medgpu.dmri.preprocessing.susceptibility import Field, measure_field
from napari_medgpu.dmri.preprocessing.weighting import turned_with_head, weighting_of
from napari_medgpu.dmri.scan.table import table_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.local_pca.noise import obstacle_to_pca
from napari_medgpu.io import as_mask
from napari_medgpu.io.metadata.gradient_files import GradientsLike, without_gradient_fault
from napari_medgpu.register.distortion.encoding import LONGEST_READOUT, Direction
from napari_medgpu.register.distortion.scans import with_its_file

_TITLES = {
    "denoise": "noise",
    "unring": "Gibbs ringing",
    "motion": "motion, eddy currents",
}
_FROM_SIDECAR = Label(empty="from the sidecar")


def _rehearsals() -> list[dict[str, Any]]:
    head = phantom.head(13)
    gradients = Gradients([0] + [1000] * 12, np.random.default_rng(0).normal(size=(13, 3)))
    return [{"dwi": head, "gradients": gradients, "phase_direction": "j"}]


@operator(
    OPERATOR,
    command="dwi-preprocess",
    image="preproc",
    gives=("mask",),
    suffix="dwi",
    revision=2,
    rehearsals=_rehearsals,
)
def preprocess(
    dwi: Annotated[Image, Label("Raw scan")],
    *,
    gradients: Annotated[GradientsLike | None, kinds.GradientFiles(), OfScan, Rare] = None,
    steps: Annotated[Sequence[str] | None, kinds.Several(STEPS), Label(titles=_TITLES)] = None,
    reverse: Annotated[Image | None, OfScan, Label("Reversed b = 0")] = None,
    fieldmap: Annotated[Image | None, OfScan, Label("Field map")] = None,
    magnitude: Annotated[Image | None, OfScan, Rare] = None,
    phase_direction: Annotated[Direction | None, OfScan, _FROM_SIDECAR] = None,
    readout_time: Annotated[
        float | None, Above(0), Between(0, LONGEST_READOUT), Unit("s"), OfScan, Rare, _FROM_SIDECAR
    ] = None,
    replace_slices: Annotated[bool, When(steps="motion"), Rare] = True,
    mask: Annotated[Mask, kinds.MaskFile(finds_brain=True), Rare] = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Correct a diffusion scan for noise, ringing, motion, eddy currents, dropped slices, distortion and bias.

    The scan is interpolated once, into the place of its first volume at b = 0, and its gradients turn with the head.
    It remembers its steps, so a fit allows for them.

    Parameters
    ----------
    dwi
        A 4D diffusion scan as it was acquired, with or without shells.
    gradients
        FSL's two files, MRtrix's .b file or a Camino scheme. By default the scan's own.
    steps
        Which to do. By default all that the scan has not had. motion includes eddy
        currents and slices. unwarp is done whenever a reversed image or a field map is given, and mask always.
    reverse
        A b = 0 image or a whole diffusion scan with the opposite phase direction, to correct the distortion.
    fieldmap
        In place of that, a map in Hz or a phase difference. The `field` of `register.unwarp` will do.
    magnitude
        The field map's magnitude image, which a phase difference needs. By default the one that BIDS names after it.
    phase_direction
        The scan's PhaseEncodingDirection: i, j or k for the first, second or third axis of its file. Eddy currents
        need only the axis, which is found from the scan if nothing tells it.
    readout_time
        The scan's TotalReadoutTime, for the distortion.
    replace_slices
        Replace the slices that lost signal, as part of motion. Without it they are only reported.
    mask
        Takes the place of the automatic brain mask. Nothing outside it is cleared.

    Returns
    -------
    Result
        The maps ``dwi``, with its gradients, and ``mask``; as the steps give them, ``noise``, ``field`` and ``bias``.
        The tables ``motion``, ``slices`` and ``shells``.

    References
    ----------
    Kellner et al. 2016, doi 10.1002/mrm.26054, on unringing.
    Andersson and Sotiropoulos 2016, doi 10.1016/j.neuroimage.2015.10.019, on predicting each volume.

    Examples
    --------
    >>> random = np.random.default_rng(0)
    >>> table = Gradients([0] + [1000] * 20, random.normal(size=(21, 3)))
    >>> scan = random.normal(100, 5, (21, 12, 12, 12))
    >>> result = preprocess(scan, gradients=table, steps=["denoise"], device="cpu")
    >>> round(float(result["noise"].data.mean())), bool(result["dwi"].data.std() < 2)
    (5, True)
    """
    record = Record(OPERATOR)
    scan = plan.with_earlier_correction(with_what_was_handed_on(with_its_file(dwi, "dwi")))
    scan.require_frames(2, "diffusion preprocessing", "Give the whole scan, with a volume for each gradient.")
    if gradients is not None:
        scan = without_gradient_fault(scan)
    table = in_fsl_frame(table_of(scan, gradients), scan.affine)
    has_field = reverse is not None or fieldmap is not None
    if magnitude is not None and fieldmap is None:
        raise MedGPUError("magnitude belongs to a field map. Give fieldmap too, or leave it out.")
    axes = axes_of(scan, phase_direction, record.warn)
    steps = plan.chosen_steps(
        scan, steps, axes.slices, has_field=has_field, replace_slices=replace_slices, warn=record.warn
    )
    weighting = weighting_of(scan, table)
    bvals = weighting.gradients.bvals
    plan.check_protocol(scan, weighting.gradients, steps)
    given_mask = as_mask(mask, scan)
    follows_head = "motion" in steps or "slices" in steps
    shows_noise = "denoise" in steps or not (obstacle_to_pca(scan) or scan.known.history)
    if "unring" in steps and (caveat := unringing_caveat(scan)):
        record.warn(caveat)
    if follows_head and not scan.placed:
        record.warn(f"{scan.name} has no voxel size, so 1 mm is assumed. Give it as mg.Volume(data, affine).")
    extras = {"noise": shows_noise, "field": has_field, "bias": "bias" in steps}
    announce(progress, ["dwi", "mask", *filter(extras.get, extras)], ["shells", *["motion", "slices"] * follows_head])

    counter = Progress(progress, work_of(steps))
    field = None
    if has_field:
        options: dict[str, Any] = {"reverse": reverse, "fieldmap": fieldmap, "magnitude": magnitude, "device": device}
        options |= {"phase_direction": phase_direction, "readout_time": readout_time}
        field = measure_field(scan, int(np.argmax(bvals <= HIGHEST_REFERENCE_B)), record, counter, **options)
    data = compute.empty_beside(scan.data, np.float32)  # first, since the budget comes from what is left
    with compute.on(device) as backend:
        if backend.is_gpu:  # they compile meanwhile
            load_kernels(backend, steps, has_mask=given_mask is not None)
        job = Job(backend, scan, weighting, axes, counter, record.warn)
        found = run_steps(job, steps, field, given_mask, shows_noise=shows_noise)
        job.finish(data)
    counter.finish()

    tables = {"shells": report.shell_table(bvals, found.signals, found.sigma, found.motion)}
    summary: dict[str, Any] = report.shell_summary(tables["shells"]) | ({"sigma": found.sigma} if found.sigma else {})
    settings: dict[str, Any] = {"steps": steps}
    if (motion := found.motion) is not None:
        tables["motion"] = report.movements(motion, scan, bvals, found.mask)
        tables["slices"] = report.slice_table(motion)
        summary |= report.motion_summary(tables["motion"], motion, scan, record.warn)
        summary |= {"phase_axis": letter_of(motion.estimator.warps.axis), "slice_axis": letter_of(axes.slices)}
        if "motion" in steps:
            table = turned_with_head(scan.with_data(data), table, motion.estimator.warps.poses, record.warn)
        if axes.other is not None:
            record.warn(
                f"No sidecar gives the PhaseEncodingDirection of {scan.name}. Its eddy currents were corrected along "
                f"{summary['phase_axis']}, which suits the scan best. If that is wrong, set phase_direction."
            )
    if field is not None:
        settings |= field.settings
        summary |= field.summary
    summary["voxels_in_mask"] = int(found.mask.sum())
    corrected = scan.with_data(data, name="dwi", gradients=table, filtered=(OPERATOR, scan.name), notes=())
    corrected = _with_history(corrected, steps, found, handed_on(scan))
    covered = found.mask if found.is_sure else None if job.usable.all() else job.usable
    return record.result(
        scan,
        _maps(corrected.knowing(frames="diffusion", covered=covered, is_in_mask=found.is_sure), found, field),
        device=backend.description,
        settings=settings,
        summary=summary,
        tables=tables,
        mask=found.mask,
        gradients=table,
    )


def _with_history(scan: Volume, steps: Sequence[str], found: Findings, details: dict[str, Any]) -> Volume:
    if "denoise" in steps and found.sigma:
        scan = scan.after("denoised", OPERATOR, sigma=found.sigma, floor_removed=found.floor != "other", **details)
    for step in steps:
        if step != "denoise" and step in plan.ACTIONS:
            scan = scan.after(plan.ACTIONS[step], OPERATOR, **details)
    return scan


def _maps(corrected: Volume, found: Findings, field: Field | None) -> list[Map]:
    maps = [
        Map(corrected, "image", "The corrected scan", primary=True),
        Map(corrected.map_of(found.mask.astype(np.uint8), "mask"), "labels", "The brain"),
    ]
    if found.level is not None:
        maps.append(Map(corrected.map_of(found.level, "noise"), "scalar", "The noise's standard deviation as acquired"))
    if field is not None:
        maps.append(Map(corrected.map_of(field.hz, "field"), "scalar", "The off-resonance field", unit="Hz"))
    if found.shading is not None:
        maps.append(Map(corrected.map_of(found.shading, "bias"), "scalar", "The shading by which the scan was divided"))
    return maps
