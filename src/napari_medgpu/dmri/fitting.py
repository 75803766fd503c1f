"""`fit`: from a scan to its maps."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Client, Progress, ProgressCallback, cancellable
from napari_medgpu.compute.memory import shortage
from napari_medgpu.dmri import catalogue, given, quality
from napari_medgpu.dmri.estimator import Estimator, Status
from napari_medgpu.dmri.kurtosis import Kurtosis
from napari_medgpu.dmri.mcmc import Chain
from napari_medgpu.dmri.model_fit import ModelFit, Request
from napari_medgpu.dmri.priors import PriorLike
from napari_medgpu.dmri.protocol import Protocol, doubts_about, protocol_of
from napari_medgpu.dmri.rows import fit_rows, maps_from
from napari_medgpu.dmri.tensor import Tensor
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.gradients import Gradients, fsl_to_scanner, in_fsl_frame
from napari_medgpu.io import ImageLike, as_mask, as_volume
from napari_medgpu.io.gradient_files import GradientsLike, as_gradients, check_length, gradient_fault
from napari_medgpu.result import Record, Result
from napari_medgpu.volume import Volume

if TYPE_CHECKING:
    from napari_medgpu.dmri.model import Model

_SEARCHES = ("grid", "lm")


def fit(
    dwi: ImageLike,
    model: "str | os.PathLike[str] | Model",
    *,
    gradients: GradientsLike | None = None,
    mask: ImageLike | None = None,
    sticks: int = 2,
    gamma: bool = False,
    preset: Literal["in-vivo", "ex-vivo"] = "in-vivo",
    constants: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    start: Mapping[str, Any] | None = None,
    search: str | Sequence[str] | None = None,
    noise: Literal["gaussian", "rician"] = "gaussian",
    sampler: Literal["mcmc"] | None = None,
    burn_in: int = 1000,
    length: int = 1250,
    thin: int = 25,
    priors: Mapping[str, PriorLike] | None = None,
    seed: int = 0,
    keep: str | Sequence[str] = (),
    device: str = "auto",
    client: "Client | None" = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Fit a diffusion model to each voxel.

    Parameters
    ----------
    dwi : Volume, file name, nibabel image or array
        A diffusion scan, corrected for motion and eddy currents. An array is in the order ``(t, z, y, x)``.
    model : {"tensor", "kurtosis", "noddi", "noddi-bingham", "ball-sticks"}, Model, or the name of a .py file
        The tensor is fitted by weighted least squares, unless an option from `fixed` to `sampler` is given. Kurtosis
        always is, and takes none of those.
        NODDI needs two or more shells, or a fixed ``fiso``. A file is run as Python.
    gradients : Gradients, DIPY's GradientTable, or what `read_gradients` takes, optional
        Files are given as one name, or as a pair. By default the .bval and .bvec files beside the scan.
    mask : Volume, file name, nibabel image or array, optional
        The voxels to fit. By default every voxel that has signal.
    sticks : {1, 2, 3}
        The number of sticks in "ball-sticks".
    gamma : bool
        Whether the diffusivity in "ball-sticks" has a gamma distribution, which suits several shells.
    preset : {"in-vivo", "ex-vivo"}
        NODDI's fixed diffusivities. "ex-vivo" also fits a share of water that does not move.
    constants : dict, optional
        The values of a `Model`'s constants: a number for each volume, or a map or one number for the voxels.
    fixed : dict, optional
        Parameters or axes that are not fitted, each with a value or a map.
    bounds : dict, optional
        Narrower bounds than the model's own, each as ``(lower, upper)``. None keeps one as it is.
    start : Result or dict, optional
        Where the fit begins: an earlier result's maps of the same names, or values or maps by name.
    search : "grid", "lm", both or (), optional
        By default both: a grid search over the parameters that have a grid, and then Levenberg-Marquardt.
    noise : {"gaussian", "rician"}
        The likelihood that is maximised or sampled.
    sampler : {None, "mcmc"}
        Whether to go on to sample the posterior. The maps are then posterior means.
    burn_in, length, thin : int
        The sweeps that are discarded, the sweeps that follow, and how many of those give one sample.
    priors : dict, optional
        Priors by name, in place of the model's own. See `Model.parameter`.
    seed : int
        The same seed gives the same draws.
    keep : "samples", "predicted" or both
        Large maps to add: the posterior samples, and the predicted signal.
    device : {"auto", "cpu", "cuda", "cuda:N"}
        Where to compute.
    client : distributed.Client, optional
        Share the voxels among its workers, such as those of `connect`. The result is that of one device.
    progress : callable, optional
        Called as ``progress(done, total)``. It may raise to cancel.

    Returns
    -------
    Result
        For the tensor ``fa``, ``md``, ``ad`` and ``rd`` (in mm^2/s); for NODDI ``ndi``, ``odi`` and ``fiso``; for
        ball and sticks ``f1``, ``f2`` and ``d``; for all ``s0``, ``direction`` and ``status``. ``result.maps``
        describes these and the rest. Directions are unit vectors in RAS axes, or in the gradients' own frame if the
        scan has no affine.

    References
    ----------
    Veraart et al. 2013, doi:10.1016/j.neuroimage.2013.05.028.
    Zhang et al. 2012, doi:10.1016/j.neuroimage.2012.03.072.

    Examples
    --------
    >>> import numpy as np, napari_medgpu as mg
    >>> bvecs = np.random.default_rng(0).normal(size=(31, 3))
    >>> table = mg.dmri.Gradients([0] + [1000] * 30, bvecs / np.linalg.norm(bvecs, axis=1, keepdims=True))
    >>> signal = np.exp(-table.bvals * (table.bvecs**2 @ [1.7e-3, 0.3e-3, 0.3e-3]))
    >>> result = mg.dmri.fit(signal.reshape(31, 1, 1, 1), "tensor", gradients=table)
    >>> round(result["fa"].data.item(), 3)
    0.799
    """
    record = Record("dmri.fit")
    check_choice("sampler", sampler, (None, "mcmc"))
    name = model if isinstance(model, str) and model in catalogue.NAMES else None
    check_choice("noise", noise, ("gaussian", "rician"))
    options = {"fixed": fixed, "bounds": bounds, "start": start, "search": search, "noise": noise, "sampler": sampler}
    is_generated = name != "kurtosis" and (name != "tensor" or any(_is_given(*item) for item in options.items()))
    _refuse_idle("the model 'ball-sticks'", name == "ball-sticks", sticks=sticks, gamma=gamma)
    _refuse_idle("the NODDI models", name in ("noddi", "noddi-bingham"), preset=preset)
    _refuse_idle("sampler='mcmc'", bool(sampler), burn_in=burn_in, length=length, thin=thin, priors=priors)
    _refuse_idle("your own models", not name, constants=constants)
    _refuse_idle("the models other than kurtosis", is_generated, **options)
    request = Request(
        given.named(constants, "constants"),
        given.named(fixed, "fixed"),
        given.named(bounds, "bounds"),
        given.named(start, "start"),
        given.named(priors, "priors"),
        _SEARCHES if search is None else _some_of("search", search, _SEARCHES),
        noise,
        Chain.checked(burn_in, length, thin, seed) if sampler else None,
        _some_of("keep", keep, ("samples", "predicted")),
    )
    if not sampler and (not request.search or "samples" in request.keep):
        raise MedGPUError(f"{'keep=samples' if request.search else 'An empty search'} needs sampler='mcmc'. Add that.")
    if not sampler and request.is_rician and "lm" not in request.search:
        raise MedGPUError("A grid search alone is by least squares. For Rician noise, add 'lm' to it or the sampler.")
    volume = as_volume(dwi, "dwi")
    volume.require_frames(7 if name else 2, "a diffusion fit", "Give the whole scan, with a volume for each gradient.")
    inside = as_mask(mask, volume)
    counter = Progress(progress, math.prod(volume.grid_shape) if inside is None else int(np.count_nonzero(inside)))
    to_scanner = fsl_to_scanner(volume.affine) if volume.placed else np.eye(3)

    entry = None if name else cancellable(partial(catalogue.users, model), counter)
    has_axes = entry is None or bool(entry.code.layout.axes)
    needs_table = entry is None or entry.code.layout.uses_gradient
    needs_table |= entry is not None and entry.code.layout.uses_b and "b" not in request.constants
    table = _gradients_for(volume, gradients) if needs_table else None
    protocol = protocol_of(table, volume.name) if table and has_axes else None
    estimator: Estimator
    if protocol and not is_generated:
        predicts = "predicted" in request.keep
        estimator = Tensor(protocol, predicts) if name == "tensor" else Kurtosis(protocol, volume.name, predicts)
    else:
        entry = entry or cancellable(
            partial(_built_in, name, protocol, volume.name, request.fixed, sticks, gamma, preset), counter
        )
        estimator = ModelFit(entry, request, given.Voxels(volume, inside, to_scanner), table, protocol)

    signals = _gathered(volume, inside, counter)  # first, since the budget is taken from the memory that is left
    with compute.team(device, client) as team:
        rows = fit_rows(team, estimator, signals, to_scanner, is_masked=inside is not None, progress=counter)

    status = rows[-1].astype(np.uint8)
    counts = {value: int(np.count_nonzero(status == int(value))) for value in Status}
    fitted = (status != int(Status.OUTSIDE)) & (status != int(Status.NOT_FITTED))
    if not (voxels := int(np.count_nonzero(fitted))):
        raise MedGPUError(
            f"No voxel of {volume.name} can be fitted: each is constant, without signal, or holds NaN or infinity. "
            "Check the scan and the mask."
        )
    if has_axes and not volume.header.has_orientation:
        record.warn(
            f"The header of {volume.name} gives no orientation, so left and right in the directions are a guess."
        )
    if table and protocol:
        record.warnings += doubts_about(table, protocol)
        record.warnings += quality.doubts_about_levels(signals, fitted, protocol)
    record.warnings += estimator.doubts
    record.warnings += quality.doubts_about_counts(counts, voxels)
    return record.result(
        volume,
        maps_from(estimator, volume, inside, rows, status),
        device=team.description,
        settings=estimator.settings,
        summary={
            "voxels": voxels,
            "measurements": volume.n_frames,
            **{value.name.lower(): counts[value] for value in (*estimator.statuses, Status.NOT_FITTED)},
        },
    )


def _refuse_idle(owner: str, applies: bool, **options: Any) -> None:
    """An option that would have no effect is a mistake, which must not pass for a result."""
    for name, value in options.items():
        if not applies and _is_given(name, value):
            raise MedGPUError(f"{name} is an option only of {owner}. Leave it out.")


def _is_given(option: str, value: Any) -> bool:
    default = (fit.__kwdefaults__ or {})[option]
    return not (isinstance(value, type(default)) and value == default) and not (
        isinstance(value, Mapping) and not value
    )


def _some_of(option: str, chosen: str | Sequence[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    names = list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    for name in names:
        check_choice(f"Each part of {option}", name, choices)
    return tuple(choice for choice in choices if choice in names)


def _built_in(
    name: str | None,
    protocol: Protocol | None,
    scan: str,
    fixed: Mapping[str, Any],
    sticks: int,
    gamma: bool,
    preset: str,
) -> catalogue.Entry:
    assert protocol is not None
    if name == "tensor":
        return catalogue.tensor()
    if name == "ball-sticks":
        return catalogue.ball_sticks(protocol, fixed, sticks, gamma)
    return catalogue.noddi(protocol, scan, fixed, preset, bingham=name == "noddi-bingham")


def _gradients_for(volume: Volume, chosen: GradientsLike | None) -> Gradients:
    gradients = volume.gradients if chosen is None else chosen
    if gradients is None:
        raise MedGPUError(
            gradient_fault(volume)
            or f"{volume.name} has no gradients. Put its .bval and .bvec files beside it, with the same name, "
            "or give them as the gradients."
        )
    table = as_gradients(gradients)
    check_length(table, volume)
    return in_fsl_frame(table, volume.affine) if volume.placed else table


def _gathered(volume: Volume, inside: np.ndarray | None, progress: Progress) -> Array:
    gather, on_gpu = partial(volume.gather, inside), compute.is_cupy(volume.data)
    try:
        return gather() if on_gpu else cancellable(gather, progress)  # a CuPy array stays on its caller's stream
    except MemoryError as error:
        raise shortage(f"a float32 copy of the voxels of {volume.name} does not fit", is_gpu=on_gpu) from error
