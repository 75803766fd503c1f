"""`denoise.adaptive`: its options and checks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Progress
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import (
    Flag,
    Internal,
    Label,
    Needs,
    Rare,
    When,
)
from napari_medgpu.core.operator import declaration_of, operator
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Client, Device, Image, Mask, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.axes import Axes, FourthAxis, Frames, choose_axes, fmri_caution
from napari_medgpu.denoise.diffusion import pca_noise, uses_pca
from napari_medgpu.denoise.estimate import Request, estimate_noise
from napari_medgpu.denoise.method import Box, Method, Task
from napari_medgpu.denoise.multiscale import Multiscale
from napari_medgpu.denoise.noise import Noise
from napari_medgpu.denoise.pipeline import Job, filter_image
from napari_medgpu.denoise.slabs import filter_in_slabs
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.bank import Way
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.inputs import as_filter

_AXES = {None: "automatic", 2: "2D, slice by slice", 3: "3D, frame by frame", 4: "4D"}
_METHODS = {"auto": "automatic", "multiscale": "multi-scale", "pca": "local PCA"}
_MODELS = {"auto": "automatic", "gaussian": "Gaussian", "rician": "Rician: MR magnitudes", "poisson": "Poisson: counts"}
_Detected: TypeAlias = Annotated[bool | None, Rare, Label(empty="let the image decide")]


@dataclass(frozen=True, eq=False, repr=False)
class Denoised(Result):
    estimate: Noise
    """For the `estimate` of a later call."""
    axes: Axes


def _rehearsals() -> list[dict[str, Any]]:
    scans = [phantom.head(8), phantom.head(), phantom.diffusion_scan()]
    return [{"image": scan, "fourth_axis": "time" if number == 0 else "auto"} for number, scan in enumerate(scans)]


@operator(
    "denoise.adaptive", for_scripts=as_filter, command="denoise", image="denoised", revision=2, rehearsals=_rehearsals
)
def adaptive(
    image: Image,
    *,
    method: Annotated[Literal["auto", "multiscale", "monomial", "pca"], Rare, Label(titles=_METHODS)] = "auto",
    strength: float = 1.0,
    refine: Annotated[bool, Label("Best quality")] = True,
    dimensions: Annotated[Literal[2, 3, 4] | None, Label("Filter in", _AXES)] = None,
    fourth_axis: Annotated[
        FourthAxis, Label("Frames", {"auto": "automatic", "cyclic": "a cycle: heartbeat"}), When(dimensions=(None, 4))
    ] = "auto",
    noise: Annotated[Literal["auto", "gaussian", "rician", "poisson"], Label(titles=_MODELS)] = "auto",
    sigma: Annotated[float | None, Rare, Label("Noise level", empty="estimate it")] = None,
    correlated: Annotated[_Detected, Flag("--correlated/--white")] = None,
    varying: Annotated[_Detected, Flag("--varying/--even")] = None,
    per_frame: _Detected = None,
    noise_region: Annotated[Image | None, Rare, Label("Measure in")] = None,
    mask: Annotated[Mask, Rare] = None,
    convolution: Annotated[
        Way, Rare, Label(titles={"auto": "whichever is faster", "fft": "FFT"}), Needs(method="monomial")
    ] = "auto",
    device: Device = "auto",
    client: Client = None,
    progress: Reporter = None,
    estimate: Annotated[Noise | None, Internal] = None,
    part: Annotated[tuple[slice, ...] | None, Internal] = None,
    out: Annotated[Array, Internal] = None,
    caution: Annotated[Callable[[str], None] | None, Internal] = None,
) -> Denoised:
    """Remove noise from a 2D, 3D or 4D image, smoothing along its structures but not across them.

    The frames of fMRI are filtered one by one, since filtering across them invalidates later statistics.

    Parameters
    ----------
    image
        The noisy scan. Its voxel size is taken into account.
    method
        auto takes pca, which is local PCA, for a diffusion scan of 10 or more volumes, and else multiscale. monomial is
        the published adaptive filter; multiscale is faster, and as a rule better.
    strength
        Filter as if the noise were this many times as strong. Above 1 smooths more; 0 changes nothing.
    refine
        Run the second stage. Without it the filter is faster, and removes less noise.
    dimensions
        How many axes are filtered together: 2 takes each slice alone, 3 each frame. By default all, but 3 for fMRI.
    fourth_axis
        In a cycle, the last frame is followed by the first, as in a heartbeat. Channels, such as diffusion directions
        or echoes, have no order. auto goes by the file, or by the values where that does not tell.
    noise
        rician is for MR magnitudes, and also removes their bias where the signal is weak. poisson is for counts, or
        multiples of them. auto is Gaussian, with a level that rises with intensity if the image shows that. With local
        PCA it is Rician, unless the scan shows that it is not.
    sigma
        The noise's standard deviation, in the image's units; for Poisson noise, where the mean is 1. By default it is
        estimated. If it is given, the noise is white and even, unless another option says otherwise.
    correlated
        Whether nearby voxels share their noise, as in CT. By default the image decides.
    varying
        Whether the noise is stronger in some places. By default the image decides.
    per_frame
        Whether each frame or channel has a noise level of its own, as in gated CT. By default the image decides.
    noise_region
        Marks a flat part, in which the noise's level and correlation are measured.
    mask
        Voxels where this is 0 are left as they are, and play no part. A zero-filled background needs no mask.
    convolution
        How the monomial method convolves. auto takes whichever is faster.
    estimate
        An earlier result's for this scan. It holds while only the method, `strength` and `refine` change.
    part
        A slice for each axis. Only that box is computed, with the values that it has in the whole result.
    out
        Receives the result, by assignment to slices.
    caution
        Is called with a warning that the user should see before the work begins.

    Returns
    -------
    The filtered image as float32, in the form in which it was given. NaN and infinite voxels stay as they are.

    References
    ----------
    Eklund, Andersson and Knutsson 2011, doi 10.1155/2011/952819, on adaptive filtering in 4D.

    Examples
    --------
    >>> noisy = np.random.default_rng(0).normal(100, 5, (8, 16, 16, 16))
    >>> bool(adaptive(noisy, device="cpu").std() < 1.5)
    True
    """
    record = Record("denoise.adaptive")
    make_method = _method(method, convolution)
    volume = as_volume(image)
    model = _usable_model(volume, noise, sigma, record.warn)
    request = Request(
        model,
        sigma,
        correlated=correlated,
        varying=varying,
        per_frame=per_frame,
        region=as_mask(noise_region, volume),
        mask=as_mask(mask, volume),
    )
    axes = choose_axes(volume, dimensions, fourth_axis, request.mask, None if estimate is None else estimate.frames)
    if text := fmri_caution(volume, axes):
        record.warn(text)
        if caution is not None:
            caution(text)
    by_pca = uses_pca(method, volume, axes, fourth_axis, request)
    method = "pca" if by_pca else "multiscale" if method == "auto" else method
    wanted, computed = _boxes(volume, axes, part)
    shape = tuple(span.stop - span.start for span in computed[-volume.ndim :])
    if out is not None and (part is not None or tuple(out.shape) != volume.shape):
        raise MedGPUError(f"out must have the shape of {volume.name}, {volume.shape}, and cannot go with part.")

    # The result first, since the budget comes from what is left.
    data = _empty_beside(volume.data, shape) if out is None else out
    with compute.executor_for(device, client) as executor:
        if estimate is not None and (estimate.pca is not None) != by_pca:
            estimate = None
        if by_pca:
            cancelling = Progress(progress, 1)
            estimate = estimate or replace(pca_noise(executor.backend, volume, request, cancelling), frames=axes.frames)
            if estimate.pca is None or (len(estimate.pca.live), *estimate.pca.shape) != volume.shape:
                raise MedGPUError(f"This noise estimate was not made for {volume.name}. Leave it out.")
        elif estimate is None:
            channels = axes.fourth == "channels"
            estimate = estimate_noise(volume, axes.measured, request, channels=channels, warn=record.warn)
            estimate = replace(estimate, frames=axes.frames)
        elif axes.fourth == "channels" and (
            estimate.components is None or len(estimate.components.rows) != volume.n_frames
        ):
            raise MedGPUError(f"This noise estimate was not made for the channels of {volume.name}. Leave it out.")
        if estimate.sigma == 0 and sigma is None:
            record.warn(f"No noise was found in {volume.name}, so it is unchanged.")
        layout = replace(axes, filtered=[1, 2, 3]) if by_pca else axes
        job = Job(volume.name, layout, estimate, make_method, strength, refine, request.mask)
        run = partial(filter_in_slabs, executor) if executor.is_remote else partial(filter_image, executor.backend)
        box = tuple(computed[axis] for axis in layout.order)
        n_missing = run(job, layout.arrange(volume.data), box, layout.arrange(data), progress)
    if n_missing == np.prod(volume.shape):
        raise MedGPUError(f"Every voxel of {volume.name} is NaN or infinite. Check the image.")
    if n_missing:
        record.warn(f"{n_missing:,} voxels of {volume.name} are NaN or infinite; they were left as they are.")
    denoised = volume.with_data(data, name="denoised", filtered=(record.operator, volume.name), notes=())
    if strength * estimate.sigma > 0:
        has_no_floor = estimate.model == "rician" or estimate.is_real_valued
        details: dict[str, Any] = {"sigma": estimate.typical_sigma, "floor_removed": has_no_floor}
        details["settings"] = {"method": method, "strength": strength, "refine": refine, "noise": noise}
        denoised = denoised.after("denoised", record.operator, **details)
    if axes.frames is not None and fourth_axis == "auto" and volume.known.frames is None:
        denoised = denoised.knowing(frames=_known_frames(volume, axes.frames))
    fourth = axes.fourth or (axes.frames and axes.frames.kind)
    result = record.result(
        volume,
        [Map(denoised if part is None else _cropped(denoised, wanted), "image", "The denoised scan", primary=True)],
        device=executor.description,
        settings={"method": method},
        summary={"sigma": estimate.sigma, "noise": estimate.describe(), "dimensions": len(axes.filtered)}
        | ({"fourth_axis": fourth} if fourth else {}),
        mask=request.mask,
    )
    return Denoised(**vars(result), estimate=estimate, axes=axes)


adaptive_result = declaration_of(adaptive).call
"""With the noise, the device and the time that a panel reports."""


def _usable_model(volume: Volume, noise: str, sigma: float | None, warn: Callable[[str], None]) -> str:
    """Replace the Rician model where an earlier filter has made its correction wrong."""
    if noise != "rician":
        return noise
    if volume.known.floor_removed:
        warn(f"The Rician bias of {volume.name} has been removed before, so it is not removed again.")
        return "auto"
    if sigma is None and volume.known.steps("denoised", "smoothed"):
        warn(
            f"{volume.name} has been filtered before, so it does not show the noise that biased it, and its Rician "
            "bias stays. To remove that, denoise the scan as it was measured."
        )
        return "auto"
    return noise


def _known_frames(volume: Volume, frames: Frames) -> str:
    if frames.kind != "channels":
        return "time"
    return "channels" if volume.gradients is None else "diffusion"


def _method(name: str, convolution: Way) -> Callable[[Task], Method]:
    if name == "monomial":
        from napari_medgpu.denoise.monomial import Monomial

        return partial(Monomial, convolution=convolution)
    return Multiscale


def _boxes(volume: Volume, axes: Axes, part: tuple[slice, ...] | None) -> tuple[Box, Box]:
    """In (t, z, y, x): what is asked for, and what has to be computed for it."""
    part = (slice(None),) * volume.ndim if part is None else part
    ranges = [range(length)[span] for span, length in zip(part, volume.shape, strict=False)]
    if len(part) != volume.ndim or not all(isinstance(r, range) and len(r) and r.step == 1 for r in ranges):
        raise MedGPUError(f"part must have a slice with some voxels and no step for each axis of {volume.name}.")
    wanted = (slice(0, 1), slice(0, 1), *(slice(r.start, r.stop) for r in ranges))[-4:]
    return wanted, (slice(0, volume.n_frames), *wanted[1:]) if axes.fourth in ("cyclic", "channels") else wanted


def _empty_beside(array: Array, shape: tuple[int, ...]) -> Array:
    model = array[tuple(map(slice, shape))] if compute.is_cupy(array) else np.broadcast_to(0, shape)
    return compute.empty_beside(model, np.float32)


def _cropped(computed: Volume, box: Box) -> Volume:
    """With only the frames of `box`, and in its place."""
    affine = computed.affine.copy()
    affine[:, 3] = affine @ [*(span.start for span in box[:0:-1]), 1]
    data = computed.data if computed.n_frames == box[0].stop - box[0].start else computed.data[box[0]]
    return replace(computed.map_of(data, computed.name), affine=affine, tr=computed.tr)
