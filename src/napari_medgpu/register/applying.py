"""`register.apply` and `register.jacobian`."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, ProgressCallback, array_module, is_cupy, to_host
from napari_medgpu.compute.memory import format_size
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner, in_fsl_frame, with_directions
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.markers import Flag, Internal, Label, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.types import Device, Filtered, Image, Reporter, Transforms
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.filters.coverage import carried
from napari_medgpu.filters.resampling import in_form_of, type_of_output
from napari_medgpu.filters.values import largest_size
from napari_medgpu.io import as_volume
from napari_medgpu.io.images import as_labels, holds_labels
from napari_medgpu.io.metadata.recognition import is_labels, is_p, is_statistic
from napari_medgpu.io.transforms.chains import as_transforms
from napari_medgpu.register import spaces
from napari_medgpu.register.sampling import Mapping, Order, carry, determinants, turn_directions
from napari_medgpu.register.streamlines import carried_streamlines, streamlines_in

_ORDERS: dict[str, Order] = {"nearest": 0, "linear": 1, "cubic": 3}
_EXACT_IN_FLOAT32 = 1 << 24
_COARSE_VOXELS = 1 << 22
_NEGLIGIBLE_SHARE = 0.005

Inverse = Annotated[bool, Label("Use the inverse")]
CheckSpace = Annotated[bool, Rare, Label("Check the space")]


def _rehearsals() -> list[dict[str, Any]]:
    head = phantom.head()
    transform = Transform.deformable(np.eye(4), np.ones((3, *head.shape)), head.affine, fixed=head, moving=head)
    return [{"image": head, "transform": transform, "inverse": inverse} for inverse in (False, True)]


@operator("register.apply", command="apply", image="transformed", rehearsals=_rehearsals)
def apply(
    image: Annotated[Image | Streamlines, kinds.ImageOrStreamlines()],
    transform: Transforms,
    *,
    like: Annotated[Image | None, Label("Onto the grid of", {None: "the fixed image"})] = None,
    inverse: Inverse = False,
    interpolation: Literal["auto", "nearest", "linear", "cubic"] = "auto",
    outside: Annotated[float | None, kinds.AnyNumber(), Rare] = None,
    directions: Annotated[bool, Rare, Label("Directions")] = False,
    check_space: CheckSpace = True,
    device: Device = "auto",
    progress: Reporter = None,
    caution: Annotated[Callable[[str], object] | None, Internal] = None,
) -> Filtered:
    """Carry an image through a transform, with one interpolation.

    Parameters
    ----------
    image
        2D, 3D or 4D, in the space of the transform's moving image. Or streamlines there, whose points are moved.
    transform
        A registration's folder or transform.h5, or a file of ANTs, ITK, FLIRT, FNIRT or FreeSurfer. Give several in
        the order in which the image passes through them.
    like
        An image in the fixed space, whose grid is wanted. By default the fixed image, if the transform records it.
    inverse
        Go the other way: from the fixed space to the moving one.
    interpolation
        auto is nearest for labels, masks, p values and directions, and otherwise linear. cubic is the B-spline.
    outside
        The value beyond the image's outermost voxels. It may be NaN. By default 1 for p values, and otherwise 0.
    directions
        The three frames are a vector's x, y and z in RAS axes, which must turn. Our own maps say so themselves.
    check_space
        Refuse an image whose space, subject or place is not the transform's.
    caution
        Given each warning.

    Returns
    -------
    The image in the form in which it was given. It is float32, but nearest neighbours keep an integer or boolean type.
    Directions and diffusion gradients turn with the anatomy. NaN and infinite voxels do not spread.

    Examples
    --------
    >>> image = Volume(np.array([[0.0, 4.0, 8.0]]), np.eye(4))
    >>> shift = Transform.linear([[1, 0, 0, 0.5], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    >>> apply(image, shift, like=image, device="cpu").data
    array([[2., 6., 8.]], dtype=float32)
    """
    warn = caution or partial(warnings.warn, category=MedGPUWarning, stacklevel=5)
    reference = None if like is None else as_volume(like, "like")
    if (lines := streamlines_in(image, warn)) is not None:
        return carried_streamlines(lines, transform, reference, warn, inverse=inverse, check_space=check_space)
    assert not isinstance(image, Streamlines)
    volume = as_volume(image)
    transforms = as_transforms(transform, volume, reference, inverse=inverse)
    if len(transforms) not in (1, volume.n_frames):
        raise MedGPUError(
            f"The transform has a matrix for each of {len(transforms)} frames, but {volume.name} has "
            f"{volume.n_frames}. Give the run that it was found for."
        )
    reference = spaces.reference_for(transforms[0], reference)
    if check_space:
        spaces.check_ends(transforms[0], volume, reference)
        spaces.check_unproven(transforms[0], volume, warn)
        spaces.check_distortion(transforms[0], volume)

    directions = directions or volume.known.kind == "direction"
    labels = interpolation == "auto" and not directions and (volume.data.dtype.kind == "b" or is_labels(volume))
    holds_p = is_p(volume)
    order = _ORDERS.get(interpolation, 0 if labels or holds_p or directions else 1)
    if directions:
        _check_directions(volume, order, len(transforms))
    infer_coverage = outside is None and not (labels or holds_p or hasattr(image, "dtype")) and _may_be_map(volume)
    outside = float(holds_p) if outside is None else outside
    dtype = np.dtype(np.float32) if directions else type_of_output(volume, order, outside)
    grid = Grid.of(reference)
    gradients = _turned_gradients(volume, transforms, grid, warn)

    with compute.on(device) as backend:
        mappings = [Mapping(backend, own, grid) for own in transforms]
        spaces.check_overlap(transforms[0], volume, reference, mappings[0].points)

        def covered(before: np.ndarray) -> np.ndarray:
            """The new voxels that are made only of voxels with data."""
            source = np.broadcast_to(before, (len(mappings), *Grid.of(volume).shape_3d))
            shares = _carried(mappings, source, volume.affine, np.dtype(np.float32), 1 if order else 0, 0.0)
            return np.asarray((shares > 1 - _NEGLIGIBLE_SHARE).all(axis=0)).reshape(grid.shape)

        source = volume.data[(None,) * (4 - volume.ndim)]
        data = _carried(mappings, source, volume.affine, dtype, order, outside, progress)
        if directions:
            turn_directions(mappings[0], data)
        output = on_fixed_grid(volume, data if volume.ndim == 4 else data.reshape(grid.shape), reference, transforms[0])
        output = carried(volume, replace(output, gradients=gradients), covered, infer_coverage=infer_coverage)
    if output.known.members:
        members = (
            replace(known, entities=spaces.moved(known.entities, output.known.space)) for known in output.known.members
        )
        output = output.knowing(members=tuple(members))
    if volume.known.meaning is None and (holds_p or directions):
        output = output.knowing(meaning=Meaning("p" if holds_p else "direction"))
    if order and (holds_labels(output) or output.known.kind == "labels"):
        output = replace(output, header=replace(output.header, intent_code=0)).knowing(meaning=None)
    return in_form_of(image, as_labels(output) if labels else output)


@operator("register.jacobian", command="jacobian", image="jacobian", rehearsals=_rehearsals)
def jacobian(
    image: Annotated[Image, Flag("", "FIXED"), Label("Fixed image")],
    transform: Transforms,
    *,
    inverse: Inverse = False,
    log: Annotated[bool, Label("Logarithm")] = False,
    check_space: CheckSpace = True,
    device: Device = "auto",
) -> Volume:
    """Map how much larger the moving anatomy is than the fixed, at each voxel.

    The value is the Jacobian determinant of the whole transform, with its affine part. It is 0 or less where the
    transform folds.

    Parameters
    ----------
    image
        An image in the fixed space, whose grid is wanted.
    transform
        As for apply.
    inverse
        Map the inverse transform, in the moving space.
    log
        Give the natural logarithm, which is NaN in a fold.
    check_space
        Refuse an image whose space, subject or place is not the transform's.
    """
    reference = as_volume(image)
    whole, *others = as_transforms(transform, None, reference, inverse=inverse)
    if others:
        raise MedGPUError("The transform has a matrix for each frame of a run. Give a single transform.")
    if check_space:
        spaces.check_ends(whole, None, reference)
    with compute.on(device) as backend:
        values = determinants(Mapping(backend, whole, Grid.of(reference))).reshape(reference.grid_shape)
    if log:
        values = np.log(np.where(values > 0, values, np.float32(np.nan)))
    meaning = Meaning("scalar", f"The {'logarithm of the ' if log else ''}Jacobian determinant")
    return reference.map_of(values, "jacobian").after("analysed", "register.jacobian").knowing(meaning=meaning)


def on_fixed_grid(volume: Volume, data: Array, reference: Volume, transform: Transform) -> Volume:
    """`volume` with `data`, which lie on the grid and in the space of `reference`."""
    place = {name: getattr(reference.header, name) for name in ("sform_code", "qform_code", "qform", "dim_info")}
    space = reference.known.space or (transform.fixed.space if transform.fixed else None)
    moved = volume.after("resampled", "register.apply").after(
        "registered", "register.apply", linear=transform.is_linear
    )
    return moved.knowing(entities=spaces.moved(volume.known.entities, space)).with_data(
        data,
        affine=reference.affine,
        placed=reference.placed,
        header=replace(volume.header, **place, slice_fields=None),
        slice_times=None,
        name="transformed",
        filtered=("register.apply", volume.name),
        notes=(),
    )


def _may_be_map(volume: Volume) -> bool:
    """A fine image that is not known to be a map is an anatomy, whose coverage is not worth working out."""
    return volume.known.kind is not None or is_statistic(volume) or math.prod(volume.grid_shape) <= _COARSE_VOXELS


def _check_directions(volume: Volume, order: int, transforms: int) -> None:
    if volume.ndim != 4 or volume.n_frames != 3 or transforms > 1:
        raise MedGPUError(f"{volume.name} is no direction map. Give three frames, x, y and z, and one transform.")
    if order:
        raise MedGPUError(
            f"{volume.name} holds directions, whose signs are arbitrary, so averaging would cancel them. "
            "Choose nearest or auto as the interpolation."
        )


def _carried(
    mappings: Sequence[Mapping],
    source: Array,
    affine: np.ndarray,
    dtype: np.dtype,
    order: Order,
    outside: float,
    progress: ProgressCallback | None = None,
) -> Array:
    """The (t, z, y, x) frames of `source` on the new grid. There is one mapping for all, or one for each."""
    if dtype.kind in "iu" and max(abs(outside), dtype.itemsize > 2 and largest_size(source)) > _EXACT_IN_FLOAT32:
        names = np.union1d(to_host(source), np.array([outside], dtype))  # some atlases number into the millions
        if len(names) > _EXACT_IN_FLOAT32:
            raise MedGPUError(f"The image has {len(names):,} labels, which is too many. Convert it to float32.")
        rank_outside = float(np.searchsorted(names, dtype.type(outside)))
        ranks = np.searchsorted(names, to_host(source))
        ranks = _carried(mappings, ranks, affine, np.dtype(np.int32), 0, rank_outside, progress)
        return array_module(source).asarray(names[ranks])
    data = _empty(source, (len(source), *mappings[0].grid.shape_3d), dtype)
    if len(mappings) == 1:
        carry(mappings[0], source, affine, data, order, outside, progress)
        return data
    counter = compute.Progress(progress, len(source))
    for frame, mapping in enumerate(mappings):
        carry(mapping, source[frame : frame + 1], affine, data[frame : frame + 1], order, outside)
        counter.advance()
    return data


def _empty(source: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if is_cupy(source):
        return compute.empty_beside(array_module(source).broadcast_to(source[:1, :1, :1, :1], shape), dtype)
    if (size := math.prod(shape) * dtype.itemsize) > (free := compute.free_memory()):
        problem = f"The transformed image would take {format_size(size)}, and {format_size(free)} of memory is free."
        raise MedGPUError(f"{problem} Give an image with a coarser grid as like.")
    return np.empty(shape, dtype)


def _turned_gradients(
    volume: Volume, transforms: Sequence[Transform], grid: Grid, warn: Callable[[str], object]
) -> Gradients | None:
    """The gradients, turned by the rotation nearest to each transform's matrix."""
    gradients = volume.gradients
    if gradients is None:
        return None
    if not transforms[0].is_linear:
        warn(
            f"The gradients of {volume.name} turn with the transform's affine part only, but a warp turns each voxel "
            "differently. Fit the model first, and transform its maps."
        )
    vectors = gradients.bvecs @ fsl_to_scanner(volume.affine).T if gradients.frame == "fsl" else gradients.bvecs
    left, _, right = np.linalg.svd([transform.matrix[:3, :3] for transform in transforms])
    turned = with_directions(gradients, (vectors[:, None] @ (left @ right))[:, 0], "scanner")
    return in_fsl_frame(turned, grid.affine) if gradients.frame == "fsl" else turned
