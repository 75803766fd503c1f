"""`fmri.subject_test`: its options and checks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.markers import (
    MODEL,
    AsStep,
    Between,
    Expects,
    Flag,
    FromStep,
    Label,
    Needs,
    NoField,
    Not,
    OfScan,
    Rare,
    When,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.tables import Tables, as_frame
from napari_medgpu.core.types import (
    Client,
    Device,
    Images,
    Mask,
    Reporter,
    Seed,
    TableForm,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.head_size import HUMAN_FWHM, default_fwhm
from napari_medgpu.fmri.options import MOTION, Drift, Events, HighPass, RepetitionTime, Response, TablePerRun, Width
from napari_medgpu.fmri.subject import noise
from napari_medgpu.fmri.subject.design import Recipe, Timing, design_from_events, design_from_matrix
from napari_medgpu.fmri.subject.earlier_smoothing import earlier_fwhm
from napari_medgpu.fmri.subject.inspection import Inspected, inspect_runs, samples_of
from napari_medgpu.fmri.subject.permutation import Plan, run_tests
from napari_medgpu.fmri.subject.preprocessed import BEFORE_A_TEST, preprocessed
from napari_medgpu.fmri.subject.prewhitening import Partition
from napari_medgpu.fmri.subject.report import expected_names, report
from napari_medgpu.fmri.subject.runs import as_runs, spans_of, timings_of
from napari_medgpu.fmri.subject.scaling import scaling_of
from napari_medgpu.fmri.subject.space import Space
from napari_medgpu.fmri.subject.spatial_filters import WIDEST_FWHM, Basis, Box, Gaussian
from napari_medgpu.fmri.subject.tested_voxels import voxels_to_test
from napari_medgpu.regions.options import Atlas, CheckSpace
from napari_medgpu.stats.analysis import Analysis, Contrast, Design, Tfce
from napari_medgpu.stats.glm import Model, model_for
from napari_medgpu.stats.group.operator import CLUSTER_FORMING_P
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.options import (
    INFERENCE,
    MOST_PERMUTATIONS,
    ClusterThreshold,
    Connectivity,
    Contrasts,
    Inference,
    Permutations,
    TwoSided,
)
from napari_medgpu.stats.reporting.clusters import atlas_for, with_clusters

_FEWEST_DF, _FEW_DF = 12, 40  # in each run, for the model of the noise


_FROM_EVENTS = When(design=None)
_STATISTICS = {"t": "linear model: t or F", "rcca": "restricted CCA"}
_FITS = {"ols": "least squares", "ar": "AR(1) prewhitening"}
_BASES = {"2d": "4 within each slice", "3d": "7 in space"}
_NULL_MODELS = {"adaptive": "order by the TR", "ar4": "AR(4)"}


def _rehearsals() -> list[dict[str, Any]]:
    usual = {"bold": phantom.head(80, tr=2), "events": "rest 20, task 20", "n_permutations": 20, "fwhm": 16}
    return [usual, usual | {"inference": ("extent", "mass", "tfce")}]


@operator("fmri.subject_test", command="subject", suffix="bold", revision=2, rehearsals=_rehearsals)
def subject_test(
    bold: Annotated[Images, Label("Runs")],
    events: Annotated[Events, _FROM_EVENTS] = None,
    contrast: Annotated[Contrasts, Label("Contrasts", empty="such as: faces - houses")] = None,
    *,
    tr: Annotated[RepetitionTime, Rare] = None,
    mask: Annotated[
        Mask,
        kinds.MaskFile(("auto", "all")),
        FromStep("mask"),
        Label(titles={None: "find the brain", "all": "none: all voxels"}),
    ] = None,
    preprocess: Annotated[
        bool, AsStep("fmri.preprocess", {"steps": BEFORE_A_TEST}, shared=("tr", "mask")), NoField
    ] = False,
    fwhm: Annotated[Width, MODEL] = None,
    statistic: Annotated[Literal["t", "rcca"], INFERENCE, Label(titles=_STATISTICS)] = "t",
    n_permutations: Annotated[Permutations, Between(0, MOST_PERMUTATIONS)] = 5000,
    inference: Inference = ("voxel",),
    two_sided: Annotated[TwoSided, Rare] = False,
    noise_model: Annotated[
        Literal["ols", "ar"], Needs(statistic=Not("rcca")), MODEL, Rare, Label("Fit by", _FITS)
    ] = "ols",
    hrf: Annotated[Response, _FROM_EVENTS] = "spm",
    derivative: Annotated[bool, Needs(hrf=Not("none")), _FROM_EVENTS, MODEL, Rare] = False,
    drift: Annotated[Drift, _FROM_EVENTS] = "cubic",
    high_pass: HighPass = 0.01,
    confounds: Annotated[
        TableForm, TablePerRun("*.tsv *.csv *.txt *.par *.1D"), FromStep(MOTION, unasked=False), MODEL
    ] = None,
    confound_columns: Annotated[
        str | Sequence[str] | None,
        When(confounds=Not(None)),
        MODEL,
        Rare,
        Flag("--confound-columns", "NAMES"),
        Label("Columns", empty="motion, or else all"),
    ] = None,
    design: Annotated[
        TableForm, kinds.TableFile("*.tsv *.csv *.txt *.mat"), OfScan, MODEL, Rare, Label(empty="from the events")
    ] = None,
    basis: Annotated[
        Literal["2d", "3d"], Expects(statistic="rcca"), INFERENCE, Rare, Label("CCA filters", _BASES)
    ] = "2d",
    cluster_threshold: ClusterThreshold = None,
    connectivity: Connectivity = None,
    scaling: Annotated[
        Literal["percent", "none"], MODEL, Rare, Label("Effects in", {"none": "the data's units"})
    ] = "percent",
    null_model: Annotated[Literal["adaptive", "ar4"], MODEL, Rare, Label("Noise", _NULL_MODELS)] = "adaptive",
    as_is: Annotated[bool, MODEL, Rare, Label("As it is")] = False,
    atlas: Annotated[Atlas, INFERENCE, Rare] = None,
    check_space: Annotated[CheckSpace, INFERENCE] = True,
    seed: Seed = 0,
    device: Device = "auto",
    client: Client = None,
    progress: Reporter = None,
) -> Result:
    """Find task activity in one subject's fMRI, by a permutation test that allows for the noise's autocorrelation.

    Parameters
    ----------
    bold
        One run or several, corrected for motion. Earlier smoothing, and drift or confounds that were removed, are
        allowed for.
    contrast
        Such as "faces - houses". "faces; houses" is an F test of both. A single condition needs none.
    mask
        The voxels to test. By default the brain. Those that are NaN, constant or without data are always left out.
    preprocess
        Correct slice timing and motion first, and align the runs.
    fwhm
        The width of the smoothing, with any that the runs have had; for restricted CCA, that of its widest filter.
        By default 6, or two voxels for a small head.
    statistic
        The linear model's t or F, or restricted CCA, which adapts the smoothing to the activity's shape.
    n_permutations
        The number of shuffles, the unshuffled data included. More give more exact p values. 0 only fits the model,
        for a group test, and gives no p by permutation and no clusters.
    noise_model
        Fit by ordinary least squares, or prewhiten with AR(1). The permutation test allows for autocorrelation in both.
    derivative
        Give each condition a second column, NAME_derivative, which takes up shifts in time.
    confounds
        Nuisance regressors for each run: a motion table or fMRIPrep's; or "motion" for what preprocessing finds.
    confound_columns
        Which confounds to use, such as "trans_*, rot_*, csf". By default the six of motion, or else all.
    design
        A ready design matrix with its own drift, in place of the events.
    basis
        The filters of restricted CCA: 4 within each slice, or 7 in space.
    scaling
        Bring the runs to one gain and give effects in percent of each voxel's mean, or keep the data's units.
    null_model
        adaptive suits the order of the noise's autoregressive model to the TR. ar4 keeps it at 4 and smooths each
        permutation anew, as in the paper; it is not valid at a short TR.
    as_is
        Take no account of earlier smoothing, filtering or cleaning, of wild volumes, of aliased breathing, or of runs
        that share their noise. The p values may then be too small.

    Returns
    -------
    Result
        The maps ``t`` (or ``F``, or ``correlation``), ``p_fwe`` (the family-wise p itself, not 1 - p) and ``mask``,
        and the group test's other maps and tables. The linear model adds the ``effect`` and its ``variance`` and, from
        a prewhitened fit, ``z``, ``p_parametric_bonferroni``, ``p_parametric_rft`` and ``p_parametric_fdr``.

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
    is_rcca = statistic == "rcca"
    if events is None and design is None:
        raise MedGPUError("The task's timing is missing. Give the events, or a ready design matrix.")
    if events is not None and design is not None:
        raise MedGPUError("Give either the events or a ready design matrix, and not both.")
    if not n_permutations and (is_rcca or len(inference) > 1 or atlas is not None):
        raise MedGPUError(
            "Restricted CCA, clusters, TFCE and an atlas need permutations. Raise n_permutations above 0."
        )
    wants_motion = isinstance(confounds, str) and confounds == MOTION
    if wants_motion and not preprocess:
        raise MedGPUError("The confounds are the head's motion, which needs preprocess. Add that, or give a table.")

    runs = as_runs(bold)
    regions = atlas_for(atlas, runs[0], check_space, record.warn)
    motion = {}
    if preprocess:
        corrected = preprocessed(runs, mask, tr, device, progress, record)
        runs = corrected.runs
        mask = corrected.mask
        motion = corrected.motion
        confounds = list(map(as_frame, motion.values())) if wants_motion else confounds
    timings = timings_of(runs, tr, record.warnings)
    recipe = Recipe(hrf, derivative, drift, high_pass, confounds, confound_columns)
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
        both_sides = two_sided and not each.is_f
        threshold = cluster_threshold
        if threshold is None and {"extent", "mass"} & set(inference):
            threshold = model.statistic_at(CLUSTER_FORMING_P / (1 + both_sides))
            if is_rcca:
                explained = threshold * model.rank if each.is_f else threshold**2
                threshold = math.sqrt(explained / (explained + model.df))
        return replace(
            Analysis(each, n_permutations, seed),
            two_sided=both_sides,
            extent_threshold=threshold if "extent" in inference else None,
            mass_threshold=threshold if "mass" in inference else None,
            cluster_connectivity=connectivity or 26,
            tfce=Tfce(connectivity=connectivity or 6) if "tfce" in inference else None,
        )

    counter = Progress(progress, n_permutations)
    with compute.executor_for(device, client) as executor:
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
        announce(progress, *expected_names(tests, is_rcca, regions is not None))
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
            linear.matrix if null.is_aliased and not as_is else None,
        )
        found = run_tests(executor, plan, runs, counter)

    settings = {
        "statistic": statistic,
        "n_permutations": n_permutations,
        "tr": trs,
        "start_time": [timing.start for timing in timings],
        "volumes": [timing.volumes for timing in timings],
        "fwhm": total_fwhm,
        "added_fwhm": added_fwhm,
        "run_factors": list(scaled.factors),
        "removed_columns": inspected.removed,
        "outliers": inspected.outliers,
        "confounds": confound_names,
        "ready_design": design is not None,
        "connectivity": connectivity,
        "ar_order": null.order,
        "whitening_order": null.whitening_order,
        "contrasts": {each.name: each.weights.tolist() for each in linear.contrasts},
    }
    record.shared_settings = {
        "fwhm": _stated_fwhm(runs, fwhm, as_is),
        "statistic": statistic,
        "noise_model": noise_model,
        "hrf": hrf,
        "derivative": derivative,
        "drift": drift,
        "scaling": scaling,
        "high_pass": high_pass if drift == "cosine" else None,
        "motion confounds": any("trans_" in name or "rot_" in name for name in confound_names),
    }
    result = report(
        record, runs[0], tested, box, linear, tests, found, scaled.in_percent, settings, executor.description
    )
    result = replace(result, tables=Tables({**result.tables.as_held(), **motion}))
    return with_clusters(result, regions, ALPHA) if n_permutations else result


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
