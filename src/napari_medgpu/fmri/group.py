"""`fmri.group_test`: its options and checks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from napari_medgpu.compute import Client, ProgressCallback
from napari_medgpu.errors import MedGPUError, check_amount, check_choice, check_count
from napari_medgpu.fmri.analysis import Analysis, Contrast, Design, Tfce
from napari_medgpu.fmri.common_space import check_one_space
from napari_medgpu.fmri.design import build_design
from napari_medgpu.fmri.glm import model_for
from napari_medgpu.fmri.group_maps import GroupMaps
from napari_medgpu.fmri.group_result import analyse, values_in
from napari_medgpu.fmri.loops import CONNECTIVITIES
from napari_medgpu.fmri.mixed_settings import check_same_settings
from napari_medgpu.fmri.repeats import by_subject
from napari_medgpu.fmri.variance_groups import with_variance_groups
from napari_medgpu.fmri.welch import Welch
from napari_medgpu.io import ImageLike, as_mask
from napari_medgpu.result import Record, Result

MOST_PERMUTATIONS = 10_000_000
KINDS = ("voxel", "extent", "mass", "tfce")
CLUSTER_FORMING_P = 0.001


def group_test(
    maps: ImageLike | Sequence[ImageLike],
    design: Any = None,
    contrasts: Any = None,
    *,
    formula: str | None = None,
    f_tests: Any = None,
    blocks: Any = None,
    whole_blocks: bool = False,
    subjects: Any = "auto",
    variance_groups: Any = "auto",
    mask: ImageLike | None = None,
    uncovered: Literal["omit", "keep"] = "omit",
    registered: bool = False,
    inference: str | Sequence[str] = ("voxel",),
    n_permutations: int = 5000,
    two_sided: bool = False,
    shuffle: Literal["auto", "permute", "flip"] = "auto",
    cluster_threshold: float | None = None,
    connectivity: Literal[6, 18, 26] | None = None,
    variance_fwhm: float = 0.0,
    tfce_convention: Literal["exact", "palm", "randomise"] = "exact",
    seed: int = 0,
    device: str = "auto",
    client: "Client | None" = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Test contrasts of a linear model in each voxel, by permutation, with family-wise error control.

    Parameters
    ----------
    maps : a 4D image, or a list of 3D ones
        One effect or contrast map for each subject, session or run, all in one space.
    design : matrix, DataFrame or file name, optional
        A design matrix, FSL's .mat, or a participants table. By default, a one-sample test of a mean above zero.
    contrasts : vector, matrix, expression, file name, or a list or dict of those, optional
        Such as "patients - controls". Each row of a matrix is a t contrast; in a dict, a matrix is one F contrast.
    formula : str, optional
        Makes the design from the table's columns, such as "group + age".
    f_tests : matrix or file name, optional
        F contrasts, each a row of 0 and 1 over the t contrasts, as in FSL's .fts.
    blocks : vector, column name or file name, optional
        Exchangeability blocks, such as the subject in paired data. Maps are permuted only within their block.
    whole_blocks : bool
        Permute or flip the blocks as units instead.
    subjects : "auto", "independent", vector, column name or file name
        Whose each map is. A subject's maps are averaged, or shuffled together, as each contrast needs. "auto" goes by
        the table's IDs, or else by the maps' names and files. "independent" counts each map as a person.
    variance_groups : "auto", "pooled", vector, column name or file name
        Groups of maps that may differ in variance, which are tested by Welch's statistic with sign flips. "auto" takes
        the groups that each contrast compares. "pooled" assumes one variance for all.
    mask : image, optional
        The voxels to test. Those that are NaN in any map, or equal in all, are always left out.
    uncovered : {"omit", "keep"}
        Whether to leave out the voxels where some map has no data, such as outside its own mask, or to take their
        values as data.
    registered : bool
        Vouch that the maps lie in one space, although their names or outlines say otherwise.
    inference : any of "voxel", "extent", "mass" and "tfce"
        What the family-wise correction takes the maximum of. The voxel statistic is always included.
    n_permutations : int
        Shuffles, the unshuffled data included. If there are no more distinct ones than this, all are used.
    two_sided : bool
        Test t contrasts in both directions.
    shuffle : {"auto", "permute", "flip"}
        By default signs are flipped if the contrast depends on the maps' mean or if variances may differ, and maps are
        permuted otherwise. "permute" pools the variance.
    cluster_threshold : float, optional
        The t or F that a cluster's voxels must exceed. By default that of an uncorrected p of 0.001.
    connectivity : {6, 18, 26}, optional
        A voxel's neighbours. By default 26 for clusters and 6 for TFCE.
    variance_fwhm : float
        Smooth the variance of t contrasts with a Gaussian this many mm wide, which adds power in small groups.
    tfce_convention : {"exact", "palm", "randomise"}
        The integral itself, or the steps and scale of another tool.
    seed : int
        The same seed gives the same shuffles on any device.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    client : distributed.Client, optional
        Share the shuffles among its workers, such as those of `connect`. The result is that of one device.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

    Returns
    -------
    Result
        The maps ``t`` (or ``F``), ``effect``, ``p_fwe``, ``p_uncorrected`` and ``p_fdr``; for each further kind of
        inference its score and corrected p, such as ``tfce`` and ``tfce_p_fwe``; and the tables ``null``, ``clusters``
        and ``design``. With several contrasts, each one's names start with its own, as in ``"age/t"``.

    References
    ----------
    Winkler et al. 2014, doi 10.1016/j.neuroimage.2014.01.060.
    Smith and Nichols 2009, doi 10.1016/j.neuroimage.2008.03.061.

    Examples
    --------
    >>> import numpy as np
    >>> maps = np.random.default_rng(0).normal(size=(12, 8, 8, 8))
    >>> maps[:, 4, 4, 4] += 4
    >>> result = group_test(maps, device="cpu")
    >>> np.argwhere(result["p_fwe"].data <= 0.05).tolist()
    [[4, 4, 4]]
    """
    record = Record("fmri.group_test")
    kinds, cluster_threshold = checked_inference(inference, cluster_threshold, connectivity)
    check_choice("shuffle", shuffle, ["auto", "permute", "flip"])
    check_choice("uncovered", uncovered, ["omit", "keep"])
    check_choice("tfce_convention", tfce_convention, ["exact", "palm", "randomise"])
    shared: dict[str, Any] = {
        "n_permutations": check_count("n_permutations", n_permutations, most=MOST_PERMUTATIONS),
        "seed": check_count("seed", seed, least=0),
        "two_sided": bool(two_sided),
        "shuffle": shuffle,
        "whole_blocks": bool(whole_blocks),
        "variance_fwhm": check_amount("variance_fwhm", variance_fwhm),
    }

    group = GroupMaps.of(maps)
    record.inputs += group.origins
    volume = group.stack
    linear = build_design(
        group.names,
        design,
        contrasts,
        formula=formula,
        f_tests=f_tests,
        blocks=blocks,
        subjects=_labels_in(subjects, "independent"),
        variance_groups=_labels_in(variance_groups, "pooled"),
    )
    by_names = linear.subjects is None and not _is_word(subjects, "independent")
    are_sure = not (by_names and group.has_namesakes)
    if _is_word(subjects, "independent"):
        linear = replace(linear, subjects=np.arange(volume.n_frames))
    elif linear.subjects is None:
        linear = replace(linear, subjects=group.subjects)
    assert linear.subjects is not None
    check_same_settings(group.members, group.names, linear.subjects.tolist())
    n_subjects = int(linear.subjects.max()) + 1
    if n_subjects == 1:
        record.warn("All maps are of one subject, so the test says nothing of other people.")
    elif by_names and blocks is None:
        record.warnings += group.warnings_about_subjects(linear.matrix)
    if cluster_threshold is not None and len({contrast.is_f for contrast in linear.contrasts}) > 1:
        raise MedGPUError(
            "One cluster_threshold cannot serve both t and F contrasts. Leave it out, or test them apart."
        )

    def test_of(contrast: Contrast) -> tuple[Design, Analysis]:
        tfce = Tfce(tfce_convention, int(connectivity or 6)) if "tfce" in kinds else None
        analysis = Analysis(contrast, **shared, cluster_connectivity=int(connectivity or 26), tfce=tfce)
        fitted, analysis = by_subject(linear, analysis, are_sure=are_sure)
        fitted, analysis = with_variance_groups(fitted, analysis, find=_is_word(variance_groups, "auto"))
        if {"extent", "mass"} & set(kinds):
            threshold = cluster_threshold or _cluster_forming_threshold(fitted, analysis)
            analysis = replace(
                analysis,
                extent_threshold=threshold if "extent" in kinds else None,
                mass_threshold=threshold if "mass" in kinds else None,
            )
        return fitted, analysis

    fitted, analyses = zip(*map(test_of, linear.contrasts), strict=True)
    inside = as_mask(mask, volume)
    figures = {"subjects": n_subjects} | ({"maps": volume.n_frames} if n_subjects < volume.n_frames else {})
    if not registered:
        check_one_space(volume, group.members, have_outlines=uncovered == "omit")
    values = values_in(volume, inside)
    if uncovered == "omit":
        common, figures["voxels_not_covered"] = group.covered_by_all(inside, values, record)
        if not common.all():
            inside = volume.scatter(common, inside, "covered").data
            values = values_in(volume, inside)

    settings = shared | {
        "inference": [kind for kind in KINDS if kind in ("voxel", *kinds)],
        "cluster_threshold": cluster_threshold,
        "connectivity": connectivity and int(connectivity),
        "tfce_convention": tfce_convention,
        "formula": formula,
        "contrasts": {contrast.name: contrast.weights.tolist() for contrast in linear.contrasts},
        "blocks": None if linear.blocks is None else linear.blocks.tolist(),
        "subjects": linear.subjects.tolist(),
        "variance_groups": _recorded(variance_groups, linear.variance_groups),
        "uncovered": uncovered,
        "registered": bool(registered),
    }
    return analyse(
        volume,
        inside,
        linear,
        analyses,
        values=values,
        fitted=fitted,
        figures=figures,
        unit=group.unit,
        device=device,
        client=client,
        progress=progress,
        record=record,
        settings=settings,
    )


def _is_word(given: object, *words: str) -> bool:
    """None, as from an empty field, stands for "auto"."""
    return (given is None and "auto" in words) or (isinstance(given, str) and given in words)


def _labels_in(given: Any, word: str) -> Any:
    """The labels, column or file that an option gives, or None if it is one of its words."""
    return None if _is_word(given, "auto", word) else given


def _recorded(given: Any, labels: np.ndarray | None) -> Any:
    return labels.tolist() if labels is not None else given or "auto"


def _cluster_forming_threshold(design: Design, analysis: Analysis) -> float:
    model = model_for(design, analysis.contrast)
    df = model.df if design.variance_groups is None else Welch.of(model, design.variance_groups).df
    sides = 2 if analysis.two_sided and not model.is_f else 1
    return model.statistic_at(CLUSTER_FORMING_P / sides, df)


def checked_inference(
    inference: str | Sequence[str], cluster_threshold: float | None, connectivity: int | None
) -> tuple[list[Any], float | None]:
    """The kinds of inference as a list, and the threshold as a float."""
    kinds = list(inference) if isinstance(inference, list | tuple | set) else [inference]
    for kind in kinds:
        check_choice("inference", kind, KINDS)
    check_choice("connectivity", connectivity, [*CONNECTIVITIES, None])
    if cluster_threshold is not None:
        cluster_threshold = check_amount("cluster_threshold", cluster_threshold, zero=False)
        if not {"extent", "mass"} & set(kinds):
            raise MedGPUError(
                "cluster_threshold is for cluster inference. Ask for 'extent' or 'mass', or leave it out."
            )
    return kinds, cluster_threshold
