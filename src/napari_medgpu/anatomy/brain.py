"""Finds the brain in a scan, for `brain_mask` and for every `mask="auto"`."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from napari_medgpu.anatomy.extraction import placement, probe, warp
from napari_medgpu.anatomy.extraction.atlas import GREY, SKULL, atlas
from napari_medgpu.anatomy.extraction.head import Head
from napari_medgpu.anatomy.extraction.intensities import normalised
from napari_medgpu.anatomy.extraction.outline import FAR_MM, on_grid, outline
from napari_medgpu.anatomy.templates import template
from napari_medgpu.compute import Array, Backend, Progress, count_true, to_host
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B
from napari_medgpu.core.storage_order import in_own_order, in_ras_order
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters import affine
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.filters.head_size import head_scale

Method: TypeAlias = Literal["auto", "template", "brightness"]

STEPS = placement.STEPS + warp.STEPS
"""How far a search advances its counter, at most."""

_FIT_MM = 2.0
_OUTLINE_MM = 1.25
_LEAST_EXTENTS_MM = (40, 100, 120)
_THICKEST_SLICE_MM = 7.5
_MOST_FRAMES = 32
_LEAST_CORRELATION = 0.5
_LEAST_INNER_CORRELATION = 0.28
_LEAST_SEEN = 0.25
_SCALES = (0.58, 1.25)  # of the template, along any axis
_MOST_ELONGATION = 1.45
_NEAR_MM = 6.0
_MOST_BEYOND_IF_STRIPPED = 0.03  # the share of the voxels with data that are not near the brain
_DIM_SCALP = 0.35  # of grey matter


@dataclass(frozen=True)
class Brain:
    mask: np.ndarray
    """Booleans on the scan's grid."""
    method: Literal["template", "brightness"]
    correlation: float | None = None
    """Within the brain, between the image and the fitted template in its contrast."""
    was_stripped: bool = False
    """Whether the image held nothing else."""
    obstacle: str | None = None
    """Why the template was not used, if it was wanted."""


def rehearsal_brain() -> Volume:
    """The template at 4 mm: the smallest image that takes a search to its end."""
    brain = template()
    return Volume(brain.data[::4, ::4, ::4], brain.affine @ np.diag([4, 4, 4, 1]), name="phantom")


def reference_image(scan: Volume, bvals: np.ndarray | None = None) -> Array:
    """The scan itself, or the mean of its least weighted volumes or, without gradients, of volumes throughout."""
    if scan.ndim < 4:
        return scan.data
    if bvals is None and scan.gradients is not None:
        bvals = scan.gradients.bvals
    if bvals is not None and len(bvals) != scan.n_frames:
        raise MedGPUError(f"There are {len(bvals)} b-values, but {scan.name} has {scan.n_frames} volumes.")
    weights = np.zeros(scan.n_frames) if bvals is None else bvals
    frames = np.flatnonzero(weights <= weights.min() + HIGHEST_REFERENCE_B).tolist()
    frames = frames[:: max(1, len(frames) // _MOST_FRAMES)]
    total = np.zeros(scan.grid_shape, np.float32)
    for frame in frames:
        total += np.nan_to_num(to_host(scan.data[frame]), posinf=0, neginf=0) / len(frames)
    return total


def load_kernels(backend: Backend) -> None:
    probe.load_kernels(backend)
    affine.load_kernels(backend, 1)


def find_brain(
    backend: Backend,
    scan: Volume,
    *,
    bvals: np.ndarray | None = None,
    method: Method = "auto",
    counter: Progress | None = None,
) -> Brain:
    """Find the brain by the template, or by its brightness where the template cannot serve.

    A 3D scan of a human head's size that the template does not fit is refused, since its scalp may be bright.
    """
    image = reference_image(scan, bvals)
    obstacle = None
    if method != "brightness":
        obstacle = obstacle_to_template(scan)
        if obstacle is None and (brain := by_template(backend, image, scan, counter)) is not None:
            return brain
        may_have_scalp = obstacle is None and scan.ndim == 3
        obstacle = obstacle or "it does not look like a human brain"
        if method == "template" or may_have_scalp:
            raise MedGPUError(
                f"No brain was found in {scan.name}: {obstacle}. Check that it shows a head and that its header "
                "has the right orientation, or make a mask with brain_mask's method 'brightness'."
            )
    mask = brain_in(to_host(image), scan)
    if not mask.any():
        raise MedGPUError(f"{scan.name} has no signal in which to find a brain. Check the scan.")
    return Brain(mask, "brightness", obstacle=obstacle)


def known_brain(scan: Volume) -> Brain | None:
    """The brain to which `brain_mask` has stripped the scan by the template, which needs no second search."""
    steps = scan.known.steps("masked")
    if not steps or "correlation" not in steps[-1].details or scan.covered is None:
        return None
    return Brain(scan.covered, "template", steps[-1].details["correlation"], was_stripped=True)


def obstacle_to_template(scan: Volume) -> str | None:
    """Why the scan's grid rules out fitting the template, if it does."""
    if not scan.placed:
        return "its voxel size and orientation are not known"
    if len(scan.grid_shape) < 3 or min(scan.grid_shape) == 1:
        return "it is a single slice"
    if head_scale(scan) < 1 or (np.sort(scan.grid_shape * scan.spacing_mm) < _LEAST_EXTENTS_MM).any():
        return "it is too small to show a human brain"
    if scan.spacing_mm.max() > _THICKEST_SLICE_MM:
        return "its voxels are too large"
    return None


def by_template(backend: Backend, image: Array, scan: Volume, counter: Progress | None = None) -> Brain | None:
    """The brain in a 3D image on the grid of `scan`, or None if the template does not fit it."""
    if (known := known_brain(scan)) is not None:
        return known
    counter = counter or Progress(None, STEPS)
    whole = normalised(backend, *in_ras_order(backend.upload(image, np.float32), scan.affine))
    if whole is None:
        return None
    fine = whole.reduced(backend, _OUTLINE_MM)
    head = whole.reduced(backend, _FIT_MM)
    shading = head.shading(backend)
    head = head.flattened(backend, shading)
    placed = counter.done + placement.STEPS
    pose = placement.place(backend, atlas(), head, counter)
    counter.advance(max(placed - counter.done, 0))
    scales = np.linalg.svd(pose[:3, :3], compute_uv=False)
    if scales[0] > min(_SCALES[1], _MOST_ELONGATION * scales[2]) or scales[2] < _SCALES[0]:
        return None
    fit = warp.fit_warp(backend, atlas(), head, pose, counter)
    if fit.correlation < _LEAST_CORRELATION or fit.inner_correlation < _LEAST_INNER_CORRELATION:
        return None
    if fit.seen < _LEAST_SEEN:
        return None

    atlas_to_mm = pose @ atlas().affine
    fine = fine.flattened(backend, on_grid(backend, Head(shading, head.affine), fine, 1))
    mask = on_grid(backend, outline(backend, fine, fit, atlas_to_mm), whole, -1) > 0
    depth_mm = on_grid(backend, Head(fit.depth_mm, atlas_to_mm), whole, FAR_MM)
    near = depth_mm > -_NEAR_MM
    has_data = whole.values > 0
    was_stripped = count_true(has_data & ~near) < _MOST_BEYOND_IF_STRIPPED * count_true(has_data)
    if was_stripped:
        mask = has_data | (depth_mm > _NEAR_MM)
    elif scan.ndim == 4 and fit.levels[SKULL] < _DIM_SCALP * fit.levels[GREY]:
        # EPI is distorted further than the warp follows, but what is bright near the brain is brain.
        mask |= near & backend.upload(in_ras_order(brain_in(to_host(image), scan), scan.affine)[0])
    mask = backend.upload(in_own_order(mask, scan.affine))
    return Brain(backend.download(mask), "template", round(fit.inner_correlation, 3), was_stripped)
