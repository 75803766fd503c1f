"""`fmri.subject_test`: its options and checks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Client, Progress, ProgressCallback
from napari_medgpu.errors import MedGPUError, check_amount, check_choice, check_count
from napari_medgpu.filters.head_size import HUMAN_FWHM, default_fwhm
from napari_medgpu.fmri.analysis import Analysis, Contrast, Design, Tfce
from napari_medgpu.fmri.glm import Model, model_for
from napari_medgpu.fmri.group import CLUSTER_FORMING_P, KINDS, MOST_PERMUTATIONS, checked_inference
from napari_medgpu.fmri.subject import noise
from napari_medgpu.fmri.subject.design import DRIFTS, RESPONSES, Recipe, Timing, design_from_events, design_from_matrix
from napari_medgpu.fmri.subject.earlier_smoothing import earlier_fwhm
from napari_medgpu.fmri.subject.inspection import Inspected, inspect_runs, samples_of
from napari_medgpu.fmri.subject.permutation import Plan, run_tests
from napari_medgpu.fmri.subject.prewhitening import Partition
from napari_medgpu.fmri.subject.report import expected_names, report
from napari_medgpu.fmri.subject.runs import as_runs, spans_of, timings_of
from napari_medgpu.fmri.subject.scaling import SCALINGS, scaling_of
from napari_medgpu.fmri.subject.space import Space
from napari_medgpu.fmri.subject.spatial_filters import WIDEST_FWHM, Basis, Box, Gaussian
from napari_medgpu.fmri.subject.tested_voxels import voxels_to_test
from napari_medgpu.io import ImageLike
from napari_medgpu.result import Record, Result, announce
from napari_medgpu.volume import Volume

_FEWEST_DF, _FEW_DF = 12, 40  # in each run, for the model of the noise


def subject_test(
    bold: ImageLike | Sequence[ImageLike],
    events: Any = None,
    contrast: Any = None,
    *,
    tr: float | None = None,
    mask: ImageLike | None = None,
    fwhm: float | None = None,
    statistic: Literal["t", "rcca"] = "t",
    n_permutations: int = 5000,
    inference: str | Sequence[str] = ("voxel",),
    two_sided: bool = False,
    noise_model: Literal["ols", "ar"] = "ols",
    hrf: Literal["spm", "glover", "none"] = "spm",
    derivative: bool = False,
    drift: Literal["cubic", "cosine", "none"] = "cubic",
    high_pass: float = 0.01,
    confounds: Any = None,
    confound_columns: str | Sequence[str] | None = None,
    design: Any = None,
    basis: Literal["2d", "3d"] = "2d",
    cluster_threshold: float | None = None,
    connectivity: Literal[6, 18, 26] | None = None,
    scaling: Literal["percent", "none"] = "percent",
    null_model: Literal["adaptive", "ar4"] = "adaptive",
    as_is: bool = False,
    seed: int = 0,
    device: str = "auto",
    client: "Client | None" = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Find task activity in one subject's fMRI, by a permutation test that allows for the noise's autocorrelation.

    Parameters
    ----------
    bold : a 4D image, or a list of runs
        Corrected for motion. Earlier smoothing, and drift or confounds that were removed, are allowed for.
    events : file name, DataFrame, dict or text; with several runs, a list with one for each
        A BIDS events table; FSL's three-column files, in a dict by condition; or a cycle of blocks in seconds, such as
        "rest 20, faces 20, rest 20, houses 20".
    contrast : expression, weights, or a list or dict of those, optional
        Such as "faces - houses". "faces; houses" is an F test of both. A single condition needs none.
    tr : float, optional
        Seconds from one volume to the next. By default that of the scan's sidecar or header.
    mask : image, "auto" or "all", optional
        The voxels to test. By default, as with "auto", the brain; "all" is every voxel. Those that are NaN, constant
        or without data are always left out.
    fwhm : float, optional
        The width of the Gaussian smoothing in mm, with any that the runs have had; for restricted CCA, that of its
        widest filter. By default 6 for a human head, and two voxels for a smaller one.
    statistic : {"t", "rcca"}
        The linear model's t or F, or restricted CCA, which adapts the smoothing to the activity's shape.
    n_permutations : int
        The size of the null distribution, the observed data included.
    inference : any of "voxel", "extent", "mass" and "tfce"
        What the family-wise correction takes the maximum of. The voxel statistic is always included.
    two_sided : bool
        Test t contrasts in both directions.
    noise_model : {"ols", "ar"}
        Fit by ordinary least squares, or prewhiten with AR(1). The permutation test allows for autocorrelation in both.
    hrf : {"spm", "glover", "none"}
        The haemodynamic response.
    derivative : bool
        Give each condition a second column, NAME_derivative, which takes up shifts in time.
    drift : {"cubic", "cosine", "none"}
        The slow change that is removed from each run.
    high_pass : float
        The highest frequency of the cosine drift, in Hz.
    confounds : file name, DataFrame or matrix, optional; with several runs, a list with one for each
        Nuisance regressors, such as the motion table of `preprocess` or fMRIPrep's confounds.
    confound_columns : list of str, optional
        Which of them to use, such as ["trans_*", "rot_*", "csf"]. By default the six of motion, or else all.
    design : DataFrame, matrix or file name, optional
        A ready design matrix with its own drift, in place of the events.
    basis : {"2d", "3d"}
        The filters of restricted CCA: 4 within each slice, or 7 in space.
    cluster_threshold : float, optional
        The statistic that a cluster's voxels must exceed. By default that of a parametric, uncorrected p of 0.001.
    connectivity : {6, 18, 26}, optional
        A voxel's neighbours. By default 26 for clusters and 6 for TFCE.
    scaling : {"percent", "none"}
        Bring the runs to one gain and give effects in percent of each voxel's mean, or keep the data's units.
    null_model : {"adaptive", "ar4"}
        How the null distribution is made. "adaptive" suits the order of the noise's autoregressive model to the TR.
        "ar4" keeps it at 4 and smooths each permutation anew, as in the paper; it is not valid at a short TR.
    as_is : bool
        Take no account of earlier smoothing, filtering or cleaning, of wild volumes, or of runs that share their
        noise. The p values may then be too small.
    seed : int
        The same seed gives the same permutations on any device.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    client : distributed.Client, optional
        Share the permutations among its workers, such as those of `connect`. The result is that of one device.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

    Returns
    -------
    Result
        The maps and tables of `group_test`, with ``correlation`` as the statistic of restricted CCA, and the tested
        ``mask``. The linear model adds the ``variance`` of a t contrast's ``effect`` and, from a prewhitened fit,
        ``z``, ``p_parametric_bonferroni``, ``p_parametric_rft`` and ``p_parametric_fdr``.

    References
    ----------
    Eklund, Andersson and Knutsson 2011, doi 10.1155/2011/627947.
    Friman et al. 2003, doi 10.1016/S1053-8119(03)00077-6.

    Examples
    --------
    >>> import numpy as np
    >>> bold = np.random.default_rng(0).normal(size=(100, 4, 8, 8))
    >>> bold[:, 2, 4, 4] += 3 * ((np.arange(100) - 3) % 20 >= 10)
    >>> result = subject_test(bold, "rest 20, task 20", tr=2, fwhm=0, n_permutations=200, device="cpu")
    >>> np.argwhere(result["p_fwe"].data <= 0.01).tolist()
    [[2, 4, 4]]
    """
    record = Record("fmri.subject_test")
    kinds, cluster_threshold = checked_inference(inference, cluster_threshold, connectivity)
    options = {"statistic": statistic, "noise_model": noise_model, "hrf": hrf, "drift": drift, "basis": basis}
    for (name, value), choices in zip(
        options.items(), [("t", "rcca"), ("ols", "ar"), RESPONSES, DRIFTS, ("2d", "3d")], strict=True
    ):
        check_choice(name, value, choices)
    check_choice("null_model", null_model, noise.NULL_MODELS)
    check_choice("scaling", scaling, SCALINGS)
    fwhm = None if fwhm is None else check_amount("fwhm", fwhm)
    high_pass = check_amount("high_pass", high_pass)
    shared: dict[str, Any] = {
        "n_permutations": check_count("n_permutations", n_permutations, most=MOST_PERMUTATIONS),
        "seed": check_count("seed", seed, least=0),
        "two_sided": bool(two_sided),
    }
    is_rcca = statistic == "rcca"
    if is_rcca and noise_model == "ar":
        raise MedGPUError("Restricted CCA is not prewhitened. Leave noise_model out: its test allows for the noise.")
    if derivative and hrf == "none":
        raise MedGPUError("Without a haemodynamic response there is no derivative. Choose an hrf, or leave it out.")
    if (events is None) == (design is None):
        raise MedGPUError("Give either the events or a ready design matrix, and not both.")

    runs = as_runs(bold)
    timings = timings_of(runs, tr, record.warnings)
    recipe = Recipe(hrf, bool(derivative), drift, high_pass, confounds, confound_columns)
    if design is None:
        linear, confound_names = design_from_events(timings, events, contrast, recipe)
    else:
        linear, confound_names = design_from_matrix(timings, design, contrast, recipe)
    record.warnings += linear.warnings
    spans = spans_of(timings)
    _check_volumes(linear, timings, spans, [])
    _check_contrasts(linear, [model_for(linear, each) for each in linear.contrasts], is_rcca, cluster_threshold)
    null = noise.NullModel.of(null_model, timings)

    def analysis_of(each: Contrast, model: Model) -> Analysis:
        both_sides, threshold = bool(two_sided) and not each.is_f, cluster_threshold
        if threshold is None and {"extent", "mass"} & set(kinds):
            threshold = model.statistic_at(CLUSTER_FORMING_P / (1 + both_sides))
            if is_rcca:
                explained = threshold * model.rank if each.is_f else threshold**2
                threshold = math.sqrt(explained / (explained + model.df))
        return replace(
            Analysis(each, **shared),
            two_sided=both_sides,
            extent_threshold=threshold if "extent" in kinds else None,
            mass_threshold=threshold if "mass" in kinds else None,
            cluster_connectivity=int(connectivity or 26),
            tfce=Tfce(connectivity=int(connectivity or 6)) if "tfce" in kinds else None,
        )

    counter = Progress(progress, shared["n_permutations"])
    with compute.team(device, client) as team:
        tested, scale = voxels_to_test(runs, mask, record.warnings)
        box = Box.around(tested, runs[0].spacing_mm, default_fwhm(runs[0]) / HUMAN_FWHM if null.adaptive else 1)
        total_fwhm, added_fwhm = _widths(runs, tested, fwhm, as_is, record)
        _check_width(added_fwhm, box, runs[0].placed, record)
        filters: Gaussian | Basis = Gaussian.of(box, added_fwhm)
        if is_rcca:
            filters = _basis(box, total_fwhm, added_fwhm, int(basis[0]), runs[0].name)
        samples = samples_of(runs, tested)
        inspected = Inspected(linear, [0] * len(runs), [[] for _ in runs])
        if not as_is:
            inspected = inspect_runs(runs, timings, samples, linear, bool(confound_names), record.warnings, counter)
        scaled = scaling_of(samples, [run.name for run in runs], scaling, record.warnings)
        del samples
        linear = inspected.design
        _check_volumes(linear, timings, spans, record.warnings)
        models = [model_for(linear, each) for each in linear.contrasts]
        tests = [(analysis_of(each, model), model) for each, model in zip(linear.contrasts, models, strict=True)]
        announce(progress, *expected_names(tests, is_rcca))
        space = Space.of(models[0], spans)
        partition = Partition.of(linear, spans)
        trs = [timing.tr for timing in timings]
        plan = Plan(
            tested,
            scale,
            scaled.factors,
            space,
            partition,
            null,
            trs,
            box,
            filters,
            tests,
            noise_model == "ar",
        )
        found = run_tests(team, plan, runs, counter)

    settings = shared | options | {
        "tr": trs,
        "start_time": [timing.start for timing in timings],
        "volumes": [timing.volumes for timing in timings],
        "fwhm": total_fwhm,
        "added_fwhm": added_fwhm,
        "scaling": scaling,
        "run_factors": list(scaled.factors),
        "as_is": bool(as_is),
        "removed_columns": inspected.removed,
        "outliers": inspected.outliers,
        "derivative": bool(derivative),
        "high_pass": high_pass,
        "confounds": confound_names,
        "ready_design": design is not None,
        "null_model": null_model,
        "ar_order": null.order,
        "whitening_order": null.whitening_order,
        "inference": [kind for kind in KINDS if kind in ("voxel", *kinds)],
        "cluster_threshold": cluster_threshold,
        "connectivity": connectivity and int(connectivity),
        "contrasts": {each.name: each.weights.tolist() for each in linear.contrasts},
    }  # fmt: skip
    record.shared_settings = {
        "fwhm": _stated_fwhm(runs, fwhm, as_is),
        **{name: settings[name] for name in ("statistic", "noise_model", "hrf", "derivative", "drift", "scaling")},
        "high_pass": high_pass if drift == "cosine" else None,
        "motion confounds": any("trans_" in name or "rot_" in name for name in confound_names),
    }
    return report(record, runs[0], tested, box, linear, tests, found, scaled.in_percent, settings, team.description)


def _stated_fwhm(runs: Sequence[Volume], given: float | None, as_is: bool) -> float:
    """All the smoothing in mm that was asked for or is on record. What is guessed from the noise varies by subject."""
    asked = default_fwhm(runs[0]) if given is None else given
    earlier = min(run.known.smoothed_mm for run in runs)
    return round(math.hypot(asked, earlier) if as_is else max(asked, earlier), 2)


def _widths(
    runs: Sequence[Volume], tested: np.ndarray, given: float | None, as_is: bool, record: Record
) -> tuple[float, float]:
    """In mm: all the smoothing, and the part of it that the runs have not had yet."""
    total = default_fwhm(runs[0]) if given is None else given
    earlier = 0.0 if as_is else min(earlier_fwhm(run, tested, guess=given is None) for run in runs)
    if not earlier:
        return total, total
    added = round(math.sqrt(max(total**2 - earlier**2, 0)), 2)
    if not all(run.known.smoothed_mm for run in runs):
        record.warn(
            f"The noise of {runs[0].name} is as smooth as after {earlier:g} mm of smoothing, so {added:.2g} mm was "
            f"added, for {max(total, earlier):g} mm in all."
        )
    elif earlier > total and given is not None:
        record.warn(
            f"{runs[0].name} has been smoothed by {earlier:.3g} mm, which is more than the {given:g} asked for."
        )
    return max(total, earlier), added


def _basis(box: Box, total_fwhm: float, added_fwhm: float, dimensions: int, name: str) -> Basis:
    if added_fwhm < total_fwhm and added_fwhm <= Basis.narrowest(box, dimensions):
        raise MedGPUError(
            f"{name} has been smoothed by about {math.sqrt(total_fwhm**2 - added_fwhm**2):.2g} mm, which leaves "
            "restricted CCA no smoothing to adapt. Test the unsmoothed run, or give a larger fwhm."
        )
    return Basis.of(box, added_fwhm, dimensions)


def _check_volumes(design: Design, timings: Sequence[Timing], spans: Sequence[slice], warnings: list[str]) -> None:
    scaled = design.matrix / np.maximum(np.linalg.norm(design.matrix, axis=0), math.ulp(0))
    left, singular, _ = np.linalg.svd(scaled, full_matrices=False)
    leverage = (left[:, singular > 1e-6 * singular[0]] ** 2).sum(axis=1)
    for timing, span in zip(timings, spans, strict=True):
        df = round(timing.volumes - leverage[span].sum())
        what = f"The {timing.volumes} volumes of {timing.name} leave {df} degrees of freedom after the design"
        if df < _FEWEST_DF:
            raise MedGPUError(f"{what}, too few to model the noise ({_FEWEST_DF}). Use fewer confounds or conditions.")
        if df < _FEW_DF:
            warnings.append(f"{what}. The model of the noise is then uncertain, and so are the p values.")


def _check_contrasts(design: Design, models: Sequence[Model], is_rcca: bool, threshold: float | None) -> None:
    for contrast, model in zip(design.contrasts, models, strict=True):
        if is_rcca and model.rank > 2:
            raise MedGPUError(
                f"Restricted CCA tests one or two regressors at once, but {contrast.name} has {model.rank}. "
                "Test them apart, or use the t statistic."
            )
    if threshold is not None and is_rcca and threshold >= 1:
        raise MedGPUError(
            f"For restricted CCA, cluster_threshold is a correlation. Give less than 1, not {threshold:g}."
        )
    if threshold is not None and not is_rcca and len({model.is_f for model in models}) > 1:
        raise MedGPUError(
            "One cluster_threshold cannot serve both t and F contrasts. Leave it out, or test them apart."
        )


def _check_width(fwhm: float, box: Box, placed: bool, record: Record) -> None:
    smallest = min(box.spacing_mm[np.array(box.mask.shape) > 1], default=math.inf)
    if fwhm > WIDEST_FWHM * smallest:
        raise MedGPUError(
            f"An fwhm of {fwhm:g} mm is more than {WIDEST_FWHM} voxels of {smallest:.3g} mm. "
            "Give a smaller one, or check the scan's voxel size."
        )
    if fwhm and not placed:
        record.warn(
            f"The scan has no voxel size, so the smoothing is {fwhm:g} voxels wide. Give a Volume with an affine."
        )
