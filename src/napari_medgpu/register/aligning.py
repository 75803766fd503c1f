"""`register.align`: its options, its checks and the order of its stages."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module
from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy import brain as brains
from napari_medgpu.anatomy.templates import MNI, NAMES, is_template_name
from napari_medgpu.compute import Backend, Progress, ProgressCallback
from napari_medgpu.core import kinds
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.markers import Above, Argument, Between, Flag, Label, Not, OfScan, Rare, When
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.types import Device, FileName, Image, Mask, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.transforms.chains import as_transforms
from napari_medgpu.register import ct, default_model, to_template
from napari_medgpu.register.applying import apply
from napari_medgpu.register.deformable import find_warp
from napari_medgpu.register.deformable import loops as deformable_loops
from napari_medgpu.register.linear import find_linear
from napari_medgpu.register.linear import loops as linear_loops
from napari_medgpu.register.linear.boundary import MOST_MOVE_MM, BoundaryFit, Epi, fit_boundary
from napari_medgpu.register.linear.fit import GOOD_QUALITY
from napari_medgpu.register.linear.frames import dimensions_of

OPERATOR = "register.align"

_SHARE = 100  # of the progress, for one stage


@dataclass(frozen=True, eq=False)
class _ImageOrTemplate(kinds.ImageFile):
    def reading(self, text: str) -> kinds.Reading | None:
        return None if is_template_name(text) else "image"


_Region = Annotated[Mask, kinds.MaskFile((kinds.AUTO,)), Label(titles={kinds.AUTO: "the brain"}), Rare]


def _rehearsals() -> list[dict[str, Any]]:
    brain = brains.rehearsal_brain()
    usual: list[dict[str, Any]] = [{"model": "rigid"}, {"model": "deformable"}, {"moving_mask": kinds.AUTO}]
    return [{"moving": brain, "fixed": brain, **options} for options in usual]


@operator(OPERATOR, command="register", image="aligned", gives=("transform",), rehearsals=_rehearsals)
def align(
    moving: Annotated[Image, _ImageOrTemplate(), Label("Moving image")],
    fixed: Annotated[Image, _ImageOrTemplate(NAMES), Argument, Label("Fixed image", {MNI: "the MNI template"})],
    *,
    model: Literal["auto", "rigid", "affine", "deformable"] = "auto",
    lesion: Annotated[Mask, OfScan] = None,
    moving_mask: Annotated[_Region, OfScan] = None,
    fixed_mask: _Region = None,
    frame: Annotated[int | None, Between(0), Rare, Label(empty="the image is 3D")] = None,
    start: Annotated[
        Transform | Result | FileName | None, kinds.TransformFiles(), OfScan, Rare, Flag("--start", "FILE")
    ] = None,
    search: Annotated[bool, Rare, Label("Search for the start")] = True,
    boundary: Annotated[Literal["auto", "yes", "no"], When(model=("auto", "rigid")), Rare] = "auto",
    extract_brain: Annotated[Literal["auto", "yes", "no"], Rare] = "auto",
    smoothness: Annotated[float, Above(0), When(model=Not("rigid", "affine")), Rare] = 1.0,
    space: Annotated[str | None, Rare, Label(empty="that of the fixed image")] = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Register one image to another, or to a template, within a contrast or across contrasts.

    It searches for its start, so the headers need not agree. A registration that fails raises an error.

    Parameters
    ----------
    moving
        A 3D or 2D image.
    fixed
        The image to align it with, or a template's name. mni is ICBM 2009a symmetric, which needs no download.
    model
        auto is deformable to a template; rigid for a run, for an EPI image on a T1, or for two images of one subject;
        and otherwise affine.
    lesion
        The voxels of the moving image that must have no influence.
    moving_mask
        The only voxels of the moving image that count. auto is the brain.
    fixed_mask
        The same for the fixed image.
    frame
        Which volume of a 4D moving image to align, counted from 0. Apply the transform to carry them all.
    start
        A rigid or affine transform that takes the place of the headers' alignment. If it leads to a good fit, no other
        start is tried.
    search
        Try other rotations and shifts too. Without it, the images must be within about a centimetre at the start.
    boundary
        End a rigid fit on the white matter's boundary. auto does so for an EPI image on a T1.
    extract_brain
        Estimate the transform from the moving image's brain, without its shading. auto does so for an affine or
        deformable fit to a brain without a skull, and takes the fixed head's brain if only the moving image has none.
    smoothness
        Above 1, the warp is smoother and follows the images less closely.
    space
        A name for the fixed image's space, such as that of a study's own template.

    Returns
    -------
    Result
        The map ``aligned``, and the ``transform`` in ITK's format.

    Examples
    --------
    >>> from scipy.ndimage import gaussian_filter
    >>> scene = gaussian_filter(np.random.default_rng(0).normal(size=(80, 80)), 2)
    >>> result = align(Volume(-scene[:, 7:], np.eye(4)), Volume(scene, np.eye(4)), model="rigid", device="cpu")
    >>> round(result.transform.matrix[0, 3])
    -7
    """
    record = Record(OPERATOR)
    if is_template_name(moving):
        raise MedGPUError(
            f"{moving} is a template, which goes second. Align your scan to it: the transform's inverse then brings "
            "the template, or an atlas, to the scan."
        )
    given = as_volume(moving, "moving")
    source = _one_frame(given, frame)
    target = _one_frame(to_template.as_fixed(fixed, space), None, is_moving=False)
    is_flat = dimensions_of(source, target) == 2
    _note_inputs(source, target, record)
    may_be_epi = not is_flat and default_model.may_be_epi_on_t1(given, target)
    is_on_trial = model == "auto" and boundary == "auto" and may_be_epi and default_model.are_unnamed(given, target)
    if model == "auto":
        model = "rigid" if boundary == "yes" else default_model.usual_model(given, target)
    ends_on_boundary = model == "rigid" and boundary == "yes"
    if model == "rigid" and boundary == "auto":
        ends_on_boundary = may_be_epi
    extracts = extract_brain == "yes"
    if extract_brain == "auto":
        extracts = to_template.is_template(target) and model != "rigid" and to_template.is_bare_brain(target)
    if is_flat and (extracts or ends_on_boundary):
        raise MedGPUError(
            f"{source.name} is a single slice, but extract_brain and boundary need a volume. Leave them out."
        )
    first = _start_matrix(start, source, target)
    spared = _outside_lesion(lesion, source)

    announce(progress, ["aligned"])
    counter = Progress(progress, brains.STEPS * extracts + _SHARE * (2 + 2 * (model == "deformable")))
    with compute.on(device) as backend:
        if backend.is_gpu:  # they compile meanwhile
            if extracts:
                brains.load_kernels(backend)
                bias.load_kernels(backend)
            linear_loops.load_kernels(backend)
            if model == "deformable":
                deformable_loops.load_kernels(backend)
        region = _region(backend, moving_mask, source)
        fixed_counts = _region(backend, fixed_mask, target)
        matched, reference = ct.comparable(backend, source, target)
        if (
            is_on_trial
            and model == "affine"
            and default_model.is_epi_on_t1(
                backend, source, target, to_template.both(region, spared), fixed_counts, first, search
            )
        ):
            model = "rigid"
            ends_on_boundary = True
        brain = None
        if extracts:
            brain = region if _is_auto(moving_mask) else to_template.brain_of(backend, source, counter)
        elif extract_brain == "auto" and model != "rigid" and not is_flat:
            # A brain would be stretched over a head, and a skull drawn into a brain.
            is_bare, fixed_is_bare = map(to_template.is_bare_brain, (source, target))
            if fixed_is_bare and not is_bare:
                brain = to_template.brain_if_head(backend, source)
            elif is_bare and not fixed_is_bare and (own := to_template.brain_if_head(backend, target)) is not None:
                reference, fixed_counts = to_template.extracted(backend, reference, target, own, fixed_counts, None)
        counts = to_template.both(region, spared)
        if brain is not None:
            matched, counts = to_template.extracted(backend, matched, source, brain, region, spared)
        epi = _preparing(source, counts) if ends_on_boundary else None
        matrix, quality = find_linear(
            backend,
            matched,
            reference,
            model="rigid" if model == "rigid" else "affine",
            moving_mask=counts,
            fixed_mask=fixed_counts,
            start=first,
            search=search,
            progress=_stage(counter, _SHARE),
            warn=record.warn,
        )
        summary: dict[str, Any] = {"model": model, "quality": round(quality, 3)}
        if epi and (fit := _on_boundary(backend, epi(), target, matrix, fixed_counts, boundary == "yes", record)):
            matrix = fit.matrix
            summary |= {"boundary_cost": round(fit.cost, 3), "boundary_moved_mm": round(fit.moved_mm, 2)}
        transform = Transform.linear(matrix, fixed=target, moving=source)
        if model == "deformable":
            warp = find_warp(
                backend,
                matched,
                reference,
                matrix,
                moving_mask=counts,
                fixed_mask=fixed_counts,
                smoothness=smoothness,
                on_fixed_grid=False,
                progress=_stage(counter, 2 * _SHARE),
            )
            transform = Transform.deformable(
                matrix, warp.displacement, warp.affine, warp.inverse_displacement, fixed=target, moving=source
            )
            summary |= {name: round(float(value), 4) for name, value in asdict(warp.quality).items()}
            summary["across_contrasts"] = warp.quality.across_contrasts
        del matched, reference
    aligned = apply(source, transform, like=target, check_space=False, device=device)
    counter.finish()

    if quality < GOOD_QUALITY:
        record.warn(
            f"{source.name} matches {target.name} only weakly (quality {quality:.2f}). Look at the result before "
            "using it. Distortion, wrong voxel sizes or a model that is too stiff can be the cause."
        )
    aligned = replace(aligned, name="aligned", filtered=(OPERATOR, source.name))
    return record.result(
        source,
        [Map(aligned, "image", f"The image after {model} registration", primary=True)],
        device=backend.description,
        settings={"fixed": target.name, "model": model, "space": Grid.of(target).space},
        summary=summary,
        outputs={"transform": transform},
        mask=brain,
    )


def _one_frame(image: Volume, frame: int | None, *, is_moving: bool = True) -> Volume:
    if frame is not None:
        check_count("frame", frame, 0, image.n_frames - 1)
    elif image.n_frames > 1:
        remedy = "Choose a volume with frame or --frame, or give" if is_moving else "Give one volume, or"
        raise MedGPUError(f"{image.name} is 4D, but registration needs a 3D image. {remedy} their mean.")
    if image.ndim < 4:
        return image
    single = image.with_data(image.data[frame or 0], tr=None, slice_times=None, start_time=None, gradients=None)
    return single.knowing(frames=None, members=())


def _note_inputs(moving: Volume, fixed: Volume, record: Record) -> None:
    record.warnings += fixed.notes
    if fixed.origin is not None:
        record.inputs.append(fixed.origin)
    for image in moving, fixed:
        may_hold_nan = image.data.dtype.kind == "f" and hasattr(image.data, "min")
        if may_hold_nan and not largest_size(image.data) <= LARGEST_VALUE:
            record.warn(f"{image.name} has NaN or infinite voxels, which had no influence on the registration.")
    if moving.placed != fixed.placed:
        name = fixed.name if moving.placed else moving.name
        record.warn(f"{name} has no voxel size, so 1 mm is assumed. Give it as mg.Volume(data, affine).")


def _preparing(epi: Volume, mask: np.ndarray | None) -> Callable[[], Epi]:
    import_module("scipy.ndimage")  # first, since two threads must not import SciPy at once
    return compute.in_background(partial(Epi.of, epi.with_data(compute.to_host(epi.data)), mask)).result


def _on_boundary(
    backend: Backend,
    epi: Epi,
    t1: Volume,
    matrix: np.ndarray,
    t1_mask: np.ndarray | None,
    is_demanded: bool,
    record: Record,
) -> BoundaryFit | None:
    """The fit to the white matter's boundary, if there is one to trust."""
    fit = fit_boundary(backend, epi, t1, matrix, t1_mask)
    if fit is None and is_demanded:
        raise MedGPUError(
            f"{epi.volume.name} is not brighter outside than inside any white matter that {t1.name} shows. "
            "The boundary fit needs an EPI or T2 image on a T1; leave it out."
        )
    if fit is not None and fit.moved_mm > MOST_MOVE_MM:
        record.warn(
            f"The fit to the white matter's boundary moved by {fit.moved_mm:.1f} mm, and was discarded. "
            f"Look at the result, and correct the distortion of {epi.volume.name} if you can."
        )
        return None
    return fit


def _start_matrix(start: Any, moving: Volume, fixed: Volume) -> np.ndarray | None:
    if start is None:
        return None
    transform, *others = as_transforms(start, moving, fixed, inverse=False)
    if others or not transform.is_linear:
        raise MedGPUError("start must be a single rigid or affine transform. Give one without a warp.")
    for image, end in (moving, transform.moving), (fixed, transform.fixed):
        if end is not None and (conflict := Grid.of(image).conflict_with(end)):
            raise MedGPUError(
                f"start was not found for {image.name}: {conflict}. Give one for these images, or leave it out."
            )
    return transform.matrix


def _outside_lesion(lesion: Any, image: Volume) -> np.ndarray | None:
    """An empty lesion is allowed, since a cohort's controls have one."""
    if lesion is None:
        return None
    marks = as_volume(lesion, "lesion")
    if not (np.abs(compute.to_host(marks.data_on_grid_of(image))) > 0).any():
        return None
    return np.logical_not(np.asarray(image.mask_from(marks)))


def _region(backend: Backend, mask: Any, image: Volume) -> np.ndarray | None:
    return brains.find_brain(backend, image).mask if _is_auto(mask) else as_mask(mask, image)


def _is_auto(mask: Any) -> bool:
    return isinstance(mask, str) and mask == kinds.AUTO


def _stage(counter: Progress, share: int) -> ProgressCallback:
    """Reports a stage's own progress as the next `share` of the whole."""
    before = counter.done
    return lambda done, total: counter.advance(before + share * done // total - counter.done)
