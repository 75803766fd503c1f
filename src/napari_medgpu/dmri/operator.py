"""`fit`: from a scan to its maps."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, Union

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress, cancellable
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner, in_fsl_frame
from napari_medgpu.core.markers import (
    MODEL,
    Argument,
    Between,
    Defining,
    Flag,
    Label,
    Needs,
    Not,
    OfScan,
    Rare,
    Section,
    Unit,
    When,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.types import (
    Client,
    Device,
    FileName,
    Image,
    Mask,
    Reporter,
    Seed,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri import catalogue, quality
from napari_medgpu.dmri.measurements import Measurements, Selection, measurements_of
from napari_medgpu.dmri.models.priors import PriorLike
from napari_medgpu.dmri.nonlinear import given
from napari_medgpu.dmri.nonlinear.model_fit import ModelFit
from napari_medgpu.dmri.nonlinear.request import Request
from napari_medgpu.dmri.options import (
    ByName,
    LargeMaps,
    ModelName,
    NoiseLevel,
    PerVolume,
    Sampler,
    Searches,
    ValuesByName,
)
from napari_medgpu.dmri.rows import fit_rows, is_fitted, maps_from
from napari_medgpu.dmri.scan.noise import Noise, as_values_show, noise_of, with_floor_left
from napari_medgpu.dmri.scan.noise_map import mapped_sigmas
from napari_medgpu.dmri.scan.orientation import GradientCheck, check_orientation
from napari_medgpu.dmri.scan.protocol import protocol_of, unchecked, warnings_about
from napari_medgpu.dmri.scan.shells import Numbers, as_setting, listed, not_dropped
from napari_medgpu.dmri.scan.table import table_of
from napari_medgpu.dmri.solvers import components
from napari_medgpu.dmri.solvers.estimator import Estimator, Status
from napari_medgpu.dmri.solvers.kurtosis import Kurtosis, Reach
from napari_medgpu.dmri.solvers.kurtosis_noise import checked_reach, floor_as_acquired
from napari_medgpu.dmri.solvers.mcmc import Chain
from napari_medgpu.dmri.solvers.tensor import Tensor
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.metadata.gradient_files import GradientsLike, without_gradient_fault

if TYPE_CHECKING:
    from napari_medgpu.dmri.models.model import Model

_SEARCHES = ("grid", "lm")


_VOLUMES = Section("Volumes")
_FITTING = Section("Fitting")
_SAMPLING = Section("Sampling")
_NONLINEAR = Needs(model=Not("kurtosis"))
_SAMPLED = Needs(sampler="mcmc")
_Values: TypeAlias = Annotated[Mapping[str, Any] | None, ValuesByName(), _NONLINEAR, _FITTING]
_Diffusivity: TypeAlias = Annotated[float | None, Between(1e-5, 1e-2), Unit("mm^2/s"), MODEL, Rare]
_PerVolume: TypeAlias = Annotated[float | Sequence[float] | FileName | None, PerVolume(), OfScan, _VOLUMES]
_Timing: TypeAlias = Annotated[_PerVolume, When(model=Not(*(name for name in catalogue.NAMES if name != "sandi")))]

_NODDIS = ("noddi", "noddi-bingham")
_WITH_A_TENSOR = ("tensor", "kurtosis", "free-water")
_SCALINGS = {None: "as the signal shows", True: "scale the b-values", False: "are ignored"}
_NOISES = {"auto": "as the scan shows", "gaussian": "Gaussian", "rician": "Rician"}
_ESTIMATES = {None: "best fit", "mcmc": "posterior, by MCMC"}


def _rehearsals() -> list[dict[str, Any]]:
    sandi = {"dwi": phantom.diffusion_scan((500, 1000, 2000, 4000, 6000)), "big_delta": 0.02, "small_delta": 0.01}
    usual = {"dwi": phantom.diffusion_scan()}
    jobs: list[dict[str, Any]] = [{"model": name, **(sandi if name == "sandi" else usual)} for name in catalogue.NAMES]
    jobs += [{"model": "noddi", "dwi": phantom.diffusion_scan((1000, 2000, b))} for b in list(catalogue.ORDERS)[1:]]
    return [job | {"force": True} for job in jobs]


@operator("dmri.fit", command="fit", suffix="dwi", revision=6, figures=quality.medians, rehearsals=_rehearsals)
def fit(
    dwi: Annotated[Image, Label("Scan")],
    model: Annotated[Union[FileName, "Model"], ModelName(), Argument, Defining],
    *,
    gradients: Annotated[GradientsLike | None, kinds.GradientFiles(), OfScan] = None,
    mask: Annotated[Mask, kinds.MaskFile((kinds.AUTO,))] = None,
    shells: Annotated[Numbers, _VOLUMES, Flag("--shells", "B,B|all"), Label(empty="where the model holds")] = "auto",
    drop: Annotated[Numbers | None, OfScan, _VOLUMES, Rare, Flag("--drop", "N,N"), Label(empty="no volume")] = None,
    b_scaling: Annotated[bool | None, OfScan, _VOLUMES, Rare, Label("Vector lengths", _SCALINGS)] = None,
    match_gains: Annotated[bool, _VOLUMES, Rare] = True,
    gradient_check: Annotated[GradientCheck, When(model=Not(*catalogue.OF_SHELLS)), _VOLUMES] = "refuse",
    big_delta: Annotated[_Timing, Label("Pulses: Δ (s)", empty="the scan's own")] = None,
    small_delta: Annotated[_Timing, Label("Pulses: δ (s)", empty="the scan's own")] = None,
    b_delta: Annotated[_PerVolume, Rare, Label("b-tensor shape", empty="the scan's own")] = None,
    sticks: Annotated[Literal[1, 2, 3], Needs(model="ball-sticks"), MODEL] = 2,
    gamma: Annotated[bool | None, Needs(model="ball-sticks"), MODEL, Label(empty="for several shells")] = None,
    preset: Annotated[
        Literal["in-vivo", "ex-vivo"],
        Needs(model=_NODDIS),
        MODEL,
        Label("Tissue", {"in-vivo": "in vivo", "ex-vivo": "ex vivo"}),
    ] = "in-vivo",
    parallel_diffusivity: Annotated[
        _Diffusivity, Needs(model=_NODDIS), Flag("", "D"), Label("d par", empty="the tissue's")
    ] = None,
    isotropic_diffusivity: Annotated[
        _Diffusivity,
        Needs(model=(*_NODDIS, "free-water", "sandi", "standard")),
        Flag("", "D"),
        Label("d iso", empty="the tissue's"),
    ] = None,
    constants: Annotated[_Values, Needs(model=Not(*catalogue.NAMES)), MODEL, Flag("--constant")] = None,
    fixed: Annotated[_Values, Flag("--fix")] = None,
    bounds: Annotated[
        Mapping[str, tuple[float | None, float | None]] | None,
        ByName(),
        _NONLINEAR,
        _FITTING,
        Flag("--bound", "NAME=LOW,HIGH"),
    ] = None,
    start: Annotated[_Values, Rare, Label("Start from", empty="the model's starts")] = None,
    search: Annotated[
        str | Sequence[str] | None,
        Searches(_SEARCHES),
        _NONLINEAR,
        _FITTING,
        Rare,
        Flag("--search", "grid|lm|grid,lm|none"),
        Label(titles={"lm": "Levenberg-Marquardt"}),
    ] = None,
    noise: Annotated[Literal["auto", "gaussian", "rician"], _FITTING, Label(titles=_NOISES)] = "auto",
    sigma: Annotated[
        Image | float | None,
        NoiseLevel(),
        Flag("--sigma", "FILE|X"),
        Needs(noise=Not("gaussian")),
        _FITTING,
        Rare,
        Label(empty="found in the scan"),
    ] = None,
    force: Annotated[bool, When(model=Not("tensor", "kurtosis", "ball-sticks")), _FITTING, Rare] = False,
    sampler: Annotated[
        Literal["mcmc"] | None, Sampler(("mcmc",)), _NONLINEAR, _SAMPLING, Label("Estimate", _ESTIMATES)
    ] = None,
    burn_in: Annotated[int, Between(0, 10**9), _SAMPLED, _SAMPLING, Rare, Label("Burn-in", step=250)] = 1000,
    length: Annotated[int, Between(1, 10**9), _SAMPLED, _SAMPLING, Rare, Label(step=250)] = 1250,
    thin: Annotated[int, Between(1, 10**8), _SAMPLED, _SAMPLING, Rare, Label("Thinning", step=5)] = 25,
    priors: Annotated[
        Mapping[str, PriorLike] | None, ByName(), _SAMPLED, _SAMPLING, Flag("--prior", "NAME=KIND")
    ] = None,
    seed: Annotated[Seed, Between(0, 2**64 - 1), When(sampler="mcmc")] = 0,
    keep: Annotated[
        str | Sequence[str],
        LargeMaps(("samples", "predicted", "tensor")),
        Rare,
        Flag("--keep", "samples|predicted|tensor"),
    ] = (),
    device: Device = "auto",
    client: Client = None,
    progress: Reporter = None,
) -> Result:
    """Fit a diffusion model to each voxel.

    The tensor is fitted by weighted least squares, unless an option of fitting or sampling is given. Kurtosis starts
    from such a fit. NODDI needs two or more shells, or a fixed fiso. SANDI and the Standard Model give posteriors,
    unless a search is named.

    Parameters
    ----------
    dwi
        A diffusion scan, corrected for motion and eddy currents.
    model
        tensor, kurtosis, noddi, noddi-bingham, ball-sticks, free-water, smt, sandi, standard, or a .py file. That is
        run as Python, so use only one that you trust.
    gradients
        FSL's two files, MRtrix's .b file or a Camino scheme. By default the scan's own: the .bval and .bvec files of
        its name, or bvals and bvecs in its folder.
    mask
        The voxels to fit, or auto for the brain. By default the brain of a preprocessed scan, or else every voxel that
        has signal.
    shells
        The b-values to fit besides the references, such as "1000,2000" or "0-1500", or all. auto takes those where the
        model holds: up to 1500 for the tensor and free water, and up to 3000 for kurtosis.
    drop
        Volumes to leave out, counting from 0, such as "3,7,10-12".
    b_scaling
        Whether to multiply each b-value by its vector's squared length. By default the signal tells.
    match_gains
        Find series that were joined at different gains, and bring them to one scale.
    big_delta
        The separation of the gradient pulses in seconds, for SANDI and your own models. By default the scheme's or the
        sidecar's.
    small_delta
        Their duration in seconds.
    b_delta
        The shape of the b-tensor: 1 for linear encoding, 0 for spherical and -0.5 for planar. By default the
        sidecar's, or else 1.
    sticks
        How many fibre directions a voxel may have, in ball-sticks.
    gamma
        Whether the diffusivity in ball-sticks has a gamma distribution. By default it has, for several shells.
    preset
        NODDI's fixed diffusivities. ex-vivo also fits a share of water that does not move.
    parallel_diffusivity
        NODDI's diffusivity along the neurites, in place of the preset's, such as 1.1e-3 for grey matter.
    isotropic_diffusivity
        That of free water, or in SANDI of the water in a soma, in place of 3e-3 or the preset's.
    constants
        The values that your own model needs: a number for each volume, or a map or one number for the voxels.
    fixed
        Parameters or axes that are not fitted, each with a number, a vector or a map.
    bounds
        Narrower bounds than the model's own. One that is left empty, or None, stays as it is.
    start
        Where the fit begins: a number, a vector or a map for a parameter.
    search
        By default both: a grid search over the parameters that have a grid, and then Levenberg-Marquardt. The tensor's
        default is weighted least squares.
    noise
        auto allows once for the noise floor of a magnitude image, as the scan's history and values show it. It does not
        for the tensor, and refuses a scan that is too noisy for kurtosis. rician allows for the floor in both, and
        skips that check. gaussian is plain least squares, with no penalty on a negative kurtosis.
    sigma
        The standard deviation of the noise as it was acquired, which sets the floor: a number, or the noise map that
        denoising gave. By default it is found.
    force
        Fit a model even if the protocol cannot determine it at the scan's noise.
    sampler
        Go on to sample the posterior, which takes far longer. The maps are then its means and standard deviations.
    burn_in
        The first sweeps, which are discarded.
    length
        The sweeps that follow those.
    thin
        One sample is kept in this many sweeps.
    priors
        In place of the model's own: uniform, ard, gaussian with a mean and an SD, or gamma with a shape and a rate,
        as in d=gamma,3,4000.
    keep
        Large maps to add: the posterior samples, the predicted signal, and the tensor's six components as FSL and
        MRtrix store them.

    Returns
    -------
    Result
        For the tensor ``fa``, ``md``, ``ad`` and ``rd`` (in mm^2/s); for NODDI ``ndi``, ``odi`` and ``fiso``; for
        ball and sticks ``f1``, ``f2`` and ``d``; for all ``s0``, ``status``, and a ``direction`` in scanner (RAS) axes.
        smt, sandi and standard have no direction.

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
    name = model if isinstance(model, str) and model in catalogue.NAMES else None
    selection = Selection(shells, drop, b_scaling, match_gains)
    if "tensor" in keep and name not in _WITH_A_TENSOR:
        raise MedGPUError(f"keep=tensor needs a model that has one: {', '.join(_WITH_A_TENSOR)}. Leave it out.")
    if name in catalogue.SAMPLED and search is None:
        sampler = "mcmc"
    asks_for_a_search = bool(fixed or bounds or start or sampler) or search is not None or sigma is not None
    asks_for_a_search |= noise == "rician"
    is_generated = name != "kurtosis" and (name != "tensor" or asks_for_a_search)
    request = Request(
        given.named(constants, "constants"),
        given.named(fixed, "fixed"),
        given.named(bounds, "bounds"),
        given.named(start, "start"),
        given.named(priors, "priors"),
        _SEARCHES if search is None else tuple(search),
        Chain.checked(burn_in, length, thin, seed) if sampler else None,
        tuple(keep),
        has_sigma=noise != "gaussian",
        force=force,
    )
    if not sampler and (not request.search or "samples" in request.keep):
        raise MedGPUError(f"{'keep=samples' if request.search else 'An empty search'} needs sampler='mcmc'. Add that.")
    volume = as_volume(dwi, "dwi")
    least_frames = 7 if name and name not in catalogue.OF_SHELLS else 2
    volume.require_frames(least_frames, "a diffusion fit", "Give the whole scan, with a volume for each gradient.")
    find_table = partial(table_of, volume, gradients, big_delta=big_delta, small_delta=small_delta, b_delta=b_delta)
    is_table_given = gradients is not None or b_delta is not None
    if is_table_given:
        volume = without_gradient_fault(volume)
    inside = _voxels_to_fit(volume, mask, find_table if is_table_given else None, device, progress)
    counter = Progress(progress, math.prod(volume.grid_shape) if inside is None else int(np.count_nonzero(inside)))
    to_scanner = fsl_to_scanner(volume.affine) if volume.placed else np.eye(3)

    tissue = catalogue.preset_of(preset, parallel_diffusivity, isotropic_diffusivity)
    entry = None  # the code of a built-in model with an axis depends on the protocol
    if name in catalogue.OF_SHELLS:
        entry = cancellable(partial(catalogue.of_shells, name, tissue.isotropic), counter)
    elif not name:
        entry = cancellable(partial(catalogue.users, model), counter)
    layout = entry.code.layout if entry else None
    has_axes = layout is None or bool(layout.axes)
    is_of_volumes = layout is None or layout.data == "volumes"
    wants_floor = sigma is not None or (noise == "rician" and not sampler)
    if is_of_volumes and wants_floor and "lm" not in request.search:
        raise MedGPUError(
            "A grid search alone is by least squares. To allow for a noise floor, add 'lm' to the search."
        )
    table = find_table() if layout is None or layout.needs_gradients(request.constants) else None
    verdict = None
    if table and (layout is None or layout.uses_gradient):
        verdict = check_orientation(volume, table, gradient_check, not_dropped(drop, volume.n_frames, volume.name))
        table = verdict.gradients
    if table and volume.placed:
        table = in_fsl_frame(table, volume.affine)
    is_plain = layout is None or not (layout.per_measurement or "b" in request.constants)
    measure = partial(measurements_of, volume, table, selection, name, tissue.parallel, layout, is_plain=is_plain)
    measurements = measure() if compute.is_cupy(volume.data) else cancellable(measure, counter)
    # A model of shell means may need a noise map first, which takes its budget from the memory that is free.
    gathered = measurements.gathering(volume, inside, counter, may_begin=is_of_volumes)
    used = measurements.gradients
    protocol = protocol_of(used, volume.name) if used and has_axes else None
    voxels_to_fit = given.Voxels(volume, inside, to_scanner)
    sigmas, gaps = (None, []) if sigma is None else voxels_to_fit.sigmas(sigma)
    record.warnings += gaps
    typical = None if sigmas is None else float(sigma if isinstance(sigma, float) else np.median(sigmas))
    found = Noise("gaussian")
    survey, known = measurements.survey, volume.known
    if noise != "gaussian" and (is_generated or name == "kurtosis"):
        known = as_values_show(known, survey)
        found = noise_of(survey, known, noise, typical)
    estimator: Estimator
    if protocol and measurements.table and not is_generated:
        predicted = unchecked(measurements.table) if "predicted" in request.keep else None
        if name == "tensor":
            estimator = Tensor(protocol, predicted)
        else:
            reach = Reach()
            if noise != "gaussian":
                found = with_floor_left(found, survey, known)
            if noise == "rician":
                reach = Reach(floor_as_acquired(survey, found, known))
            elif noise == "auto":
                reach = checked_reach(protocol, survey, found, known, volume.name, record.warn)
            floors = None if known.floor_removed else sigmas
            modelled = None if noise == "gaussian" else found
            estimator = Kurtosis(protocol, volume.name, predicted, modelled, floors, reach)
    else:
        if entry and used and name:
            entry = catalogue.for_protocol(entry, used, volume.name, request.fixed, force=force)
        entry = entry or cancellable(
            partial(catalogue.with_axes, name, protocol, volume.name, request.fixed, sticks, gamma, tissue), counter
        )
        if noise != "gaussian" and is_of_volumes:
            found = _usable(found, request)
        is_mapped = found.likelihood == "rician" and not is_of_volumes and not volume.known.steps("denoised")
        mapped = mapped_sigmas(volume, inside, device, counter) if is_mapped else None
        estimator = ModelFit(entry, request, voxels_to_fit, measurements, protocol, found, sigmas, mapped)
    if "tensor" in keep:
        estimator.quantities = components.added_to(estimator.quantities)
        estimator.working_bytes += components.WORKING_BYTES

    announce(progress, [*(quantity.name for quantity in estimator.quantities), "status"])
    diffusivities = {"parallel_diffusivity": parallel_diffusivity, "isotropic_diffusivity": isotropic_diffusivity}
    record.shared_settings = {
        "model": name or "your own",
        "shells": as_setting(shells),
        "noise": noise if is_generated or name == "kurtosis" else "auto",
        "sticks": sticks,
        "gamma": gamma,
        "preset": preset,
        **{key: value for key, value in diffusivities.items() if value},
        "fixed": _numbers_among(request.fixed),
        "bounds": given.described(request.bounds),
        "search": sorted(request.search),
        "sampler": sampler,
        "priors": given.described(request.priors),
    }
    signals = gathered()  # first: the budget is taken from the memory that is left
    with compute.executor_for(device, client) as executor:
        rows = fit_rows(executor, estimator, signals, to_scanner, is_masked=inside is not None, progress=counter)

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
        record.warnings += warnings_about(used, protocol)
    if verdict and verdict.warning:
        record.warn(verdict.warning)
    record.warnings += measurements.warnings
    if found.warning:
        record.warn(found.warning)
    if "predicted" in request.keep:
        _restore_gains(estimator, rows, measurements)
    record.warnings += estimator.warnings
    record.warnings += quality.warnings_about_counts(counts, voxels)
    return record.result(
        volume,
        maps_from(estimator, volume, inside, rows, status),
        device=executor.description,
        settings={
            **given.described({"sigma": sigma}),
            **estimator.settings,
            **measurements.settings,
            **({"gradient_change": verdict.change} if verdict and verdict.change else {}),
        },
        summary={
            "voxels": voxels,
            "measurements": len(measurements.used),
            **({"shells": listed(used.bvals)} if used else {}),
            **({"gradients": verdict.finding} if verdict else {}),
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


def _voxels_to_fit(
    volume: Volume, mask: Mask, find_table: Callable[[], Gradients] | None, device: str, progress: Reporter
) -> np.ndarray | None:
    if mask is None:
        covered = volume.covered
        return None if covered is None or covered.all() else covered
    if not (isinstance(mask, str) and mask == kinds.AUTO):
        return as_mask(mask, volume)
    from napari_medgpu.anatomy.brain import STEPS, find_brain

    bvals = None if find_table is None else find_table().bvals
    with compute.on(device) as backend:
        return find_brain(backend, volume, bvals=bvals, counter=Progress(progress, STEPS)).mask
