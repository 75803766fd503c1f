"""`fit`: from a scan to its maps."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Client, Progress, ProgressCallback, cancellable
from napari_medgpu.dmri import catalogue, given, quality
from napari_medgpu.dmri.estimator import Estimator, Status
from napari_medgpu.dmri.kurtosis import Kurtosis
from napari_medgpu.dmri.mcmc import Chain
from napari_medgpu.dmri.measurements import Measurements, Selection, measurements_of
from napari_medgpu.dmri.model_fit import ModelFit, Request
from napari_medgpu.dmri.noise import Noise, noise_of
from napari_medgpu.dmri.priors import PriorLike
from napari_medgpu.dmri.protocol import Protocol, doubts_about, protocol_of, unchecked
from napari_medgpu.dmri.rows import fit_rows, is_fitted, maps_from
from napari_medgpu.dmri.shells import Numbers, as_setting, listed
from napari_medgpu.dmri.tensor import Tensor
from napari_medgpu.errors import MedGPUError, check_amount, check_choice
from napari_medgpu.gradients import Gradients, fsl_to_scanner, in_fsl_frame
from napari_medgpu.io import ImageLike, as_mask, as_volume
from napari_medgpu.io.gradient_files import (
    GradientsLike,
    as_gradients,
    check_length,
    gradient_fault,
    without_gradient_fault,
)
from napari_medgpu.result import Record, Result, announce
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
    shells: Numbers = "auto",
    drop: Numbers | None = None,
    b_scaling: bool | None = None,
    match_gains: bool = True,
    sticks: int = 2,
    gamma: bool | None = None,
    preset: Literal["in-vivo", "ex-vivo"] = "in-vivo",
    constants: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    start: Mapping[str, Any] | None = None,
    search: str | Sequence[str] | None = None,
    noise: Literal["auto", "gaussian", "rician"] = "auto",
    sigma: float | None = None,
    force: bool = False,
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
        Files are given as one name, or as a pair. By default the scan's own: the .bval and .bvec files of its name, or
        FSL's bvals and bvecs in its folder.
    mask : Volume, file name, nibabel image or array, optional
        The voxels to fit. By default every voxel that has signal.
    shells : "auto", "all", b-values, or text such as "1000,2000" or "0-1500"
        The shells to fit, besides the references. By default those where the model holds: up to b = 1500 for the
        tensor, and up to 3000 for kurtosis.
    drop : volume numbers from 0, or text such as "3,7,10-12", optional
        Volumes to leave out.
    b_scaling : bool, optional
        Whether to multiply each b-value by its vector's squared length. By default the signal tells.
    match_gains : bool
        Whether to find series that were joined at different gains, and bring them to one scale.
    sticks : {1, 2, 3}
        The number of sticks in "ball-sticks".
    gamma : bool, optional
        Whether the diffusivity in "ball-sticks" has a gamma distribution. By default it has, for several shells.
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
    noise : {"auto", "gaussian", "rician"}
        "auto" allows once for the noise floor of a magnitude image, as the scan's history and values show it. "rician"
        does the same, for the tensor too. "gaussian" is plain least squares. Weighted least squares allows for none.
    sigma : float, optional
        For a scan that was denoised and kept its floor: the noise's standard deviation before. By default it is found.
    force : bool
        Whether to fit a model even if the protocol cannot determine it at the scan's noise.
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
        scan has no affine. Each map is `covered` only where it was fitted and the signal determines it.
        ``result.summary`` names the shells and the noise that were used.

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
    check_choice("noise", noise, ("auto", "gaussian", "rician"))
    check_choice("force", force, (False, True))
    if sigma is not None and noise == "gaussian":
        raise MedGPUError("sigma sets a noise floor, which noise='gaussian' does not allow for. Leave one of them out.")
    sigma = None if sigma is None else check_amount("sigma", sigma, zero=False)
    selection = Selection(shells, drop, b_scaling, match_gains)
    options = {"fixed": fixed, "bounds": bounds, "start": start, "search": search, "sampler": sampler, "sigma": sigma}
    if noise == "rician":
        options["noise"] = noise
    is_generated = name != "kurtosis" and (name != "tensor" or any(_is_given(*item) for item in options.items()))
    _refuse_idle("the model 'ball-sticks'", name == "ball-sticks", sticks=sticks, gamma=gamma or None)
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
        Chain.checked(burn_in, length, thin, seed) if sampler else None,
        _some_of("keep", keep, ("samples", "predicted")),
        has_sigma=noise != "gaussian",
        force=force,
    )
    if not sampler and (not request.search or "samples" in request.keep):
        raise MedGPUError(f"{'keep=samples' if request.search else 'An empty search'} needs sampler='mcmc'. Add that.")
    if "lm" not in request.search and (sigma is not None or (noise == "rician" and not sampler)):
        raise MedGPUError(
            "A grid search alone is by least squares. To allow for a noise floor, add 'lm' to the search."
        )
    volume = as_volume(dwi, "dwi")
    volume.require_frames(7 if name else 2, "a diffusion fit", "Give the whole scan, with a volume for each gradient.")
    if gradients is not None:
        volume = without_gradient_fault(volume)
    inside = as_mask(mask, volume)
    counter = Progress(progress, math.prod(volume.grid_shape) if inside is None else int(np.count_nonzero(inside)))
    to_scanner = fsl_to_scanner(volume.affine) if volume.placed else np.eye(3)

    entry = None if name else cancellable(partial(catalogue.users, model), counter)
    has_axes = entry is None or bool(entry.code.layout.axes)
    needs_table = entry is None or entry.code.layout.uses_gradient
    needs_table |= entry is not None and entry.code.layout.uses_b and "b" not in request.constants
    table = _gradients_for(volume, gradients) if needs_table else None
    is_plain = entry is None or not (entry.code.layout.per_measurement or "b" in request.constants)
    measure = partial(measurements_of, volume, table, selection, name, preset, has_axes=has_axes, is_plain=is_plain)
    measurements = measure() if compute.is_cupy(volume.data) else cancellable(measure, counter)
    used = measurements.gradients
    protocol = protocol_of(used, volume.name) if used and has_axes else None
    found = Noise("gaussian")
    estimator: Estimator
    if protocol and measurements.table and not is_generated:
        predicted = unchecked(measurements.table) if "predicted" in request.keep else None
        estimator = Tensor(protocol, predicted) if name == "tensor" else Kurtosis(protocol, volume.name, predicted)
    else:
        entry = entry or cancellable(
            partial(_built_in, name, protocol, volume.name, request.fixed, sticks, gamma, preset), counter
        )
        if noise != "gaussian":
            found = _usable(noise_of(measurements.survey, volume.known, noise, sigma), request)
        estimator = ModelFit(entry, request, given.Voxels(volume, inside, to_scanner), measurements, protocol, found)

    announce(progress, [*(quantity.name for quantity in estimator.quantities), "status"])
    record.shared_settings = {
        "model": name or "your own",
        "shells": as_setting(shells),
        "noise": noise if is_generated else "auto",
        "sticks": int(sticks),
        "gamma": gamma,
        "preset": preset,
        "fixed": _numbers_among(request.fixed),
        "bounds": given.described(request.bounds),
        "search": sorted(request.search),
        "sampler": sampler,
        "priors": given.described(request.priors),
    }
    signals = measurements.gathered(volume, inside, counter)  # first: the budget is taken from the memory that is left
    with compute.team(device, client) as team:
        rows = fit_rows(team, estimator, signals, to_scanner, is_masked=inside is not None, progress=counter)

    status = rows[-1].astype(np.uint8)
    counts = {value: int(np.count_nonzero(status == int(value))) for value in Status}
    if not (voxels := int(np.count_nonzero(is_fitted(status)))):
        raise MedGPUError(
            f"No voxel of {volume.name} can be fitted: each is constant, without signal, or holds NaN or infinity. "
            "Check the scan and the mask."
        )
    if has_axes and not volume.header.has_orientation:
        record.warn(
            f"The header of {volume.name} gives no orientation, so left and right in the directions are a guess."
        )
    if used and protocol:
        record.warnings += doubts_about(used, protocol)
    record.warnings += measurements.warnings
    if found.warning:
        record.warn(found.warning)
    if "predicted" in request.keep:
        _restore_gains(estimator, rows, measurements)
    record.warnings += estimator.doubts
    record.warnings += quality.doubts_about_counts(counts, voxels)
    return record.result(
        volume,
        maps_from(estimator, volume, inside, rows, status),
        device=team.description,
        settings=estimator.settings | measurements.settings,
        summary={
            "voxels": voxels,
            "measurements": len(measurements.used),
            **({"shells": listed(used.bvals)} if used else {}),
            "noise": found.described,
            **{value.name.lower(): counts[value] for value in (*estimator.statuses, Status.NOT_FITTED)},
        },
        mask=inside,
        gradients=used,
    )


def _usable(noise: Noise, request: Request) -> Noise:
    """Only Levenberg-Marquardt allows for a floor that denoising left. The sampler can do so for Rician noise."""
    if "lm" in request.search or (noise.floor_sigma is None and (request.chain or noise.likelihood == "gaussian")):
        return noise
    return Noise("gaussian", "without Levenberg-Marquardt, the floor is not allowed for")


def _restore_gains(estimator: Estimator, rows: np.ndarray, measurements: Measurements) -> None:
    """Put the predicted signal, which is the last map, on the scale of each volume as it was measured."""
    last = sum(quantity.frames for quantity in estimator.quantities)
    if (measurements.gains != 1).any():
        rows[last - len(measurements.gains) : last] *= measurements.gains[:, None]


def _numbers_among(values: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers as they are, and maps without their names, which are each subject's own."""
    return {name: "a map" if isinstance(value, str) else value for name, value in given.described(values).items()}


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
    gamma: bool | None,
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
            or f"{volume.name} has no gradients. Put its .bval and .bvec files beside it, with the same name, or "
            "bvals and bvecs in its folder, or give them as the gradients."
        )
    table = as_gradients(gradients)
    check_length(table, volume)
    return in_fsl_frame(table, volume.affine) if volume.placed else table
