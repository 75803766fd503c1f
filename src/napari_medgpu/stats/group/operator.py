"""`fmri.group_test`: its options and checks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, cast

import numpy as np

from napari_medgpu.compute import in_background
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.markers import MODEL, Expects, Flag, Label, Rare, Unit
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.tables import Tables
from napari_medgpu.core.types import Client, Device, Images, Mask, Reporter, Seed, TableForm
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_mask
from napari_medgpu.regions.options import Atlas, CheckSpace
from napari_medgpu.stats.analysis import Analysis, Contrast, Design, Tfce
from napari_medgpu.stats.designs.design import build_design
from napari_medgpu.stats.designs.repeats import by_subject
from napari_medgpu.stats.glm import model_for
from napari_medgpu.stats.group.common_space import check_one_space
from napari_medgpu.stats.group.maps import GroupMaps
from napari_medgpu.stats.group.mixed_settings import check_same_settings
from napari_medgpu.stats.group.region_sources import table_file
from napari_medgpu.stats.group.region_tables import region_table
from napari_medgpu.stats.group.result import analyse
from napari_medgpu.stats.group.voxels import Voxels
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.options import (
    INFERENCE,
    ClusterThreshold,
    Connectivity,
    Contrasts,
    Inference,
    Permutations,
    TwoSided,
)
from napari_medgpu.stats.reporting.clusters import atlas_for, with_clusters
from napari_medgpu.stats.reporting.findings import output_names, prefixes
from napari_medgpu.stats.reporting.listings import ATLAS
from napari_medgpu.stats.reporting.subject_values import (
    SUBJECTS,
    VALUES,
    subjects_table,
    with_voxel_values,
    within_size,
)
from napari_medgpu.stats.variance_groups import with_variance_groups
from napari_medgpu.stats.welch import Welch

CLUSTER_FORMING_P = 0.001


_Labels: TypeAlias = Annotated[TableForm, kinds.TableFile("*.grp *.csv *.txt", "column, file or labels"), MODEL, Rare]
_CONVENTIONS = {"exact": "the exact integral", "palm": "PALM", "randomise": "FSL randomise"}
_SHUFFLES = {"auto": "automatic", "permute": "permuting", "flip": "flipping signs"}


class _MapsOrTable(kinds.ImageFiles):
    def described(self) -> str:
        return "images, or a table of regions"

    def reading(self, text: str) -> kinds.Reading | None:
        return "name" if table_file(Path(text)) else "image"


def _rehearsals() -> list[dict[str, Any]]:
    usual = {"maps": phantom.head(24), "n_permutations": 20, "inference": ("extent", "mass", "tfce")}
    return [usual, usual | {"design": np.eye(2).repeat([8, 16], axis=0), "contrasts": [1, -1]}]


@operator("fmri.group_test", command="group", in_batch=False, rehearsals=_rehearsals)
def group_test(
    maps: Annotated[Images | TableForm | Result, _MapsOrTable()],
    design: Annotated[
        TableForm, kinds.TableFile("*.tsv *.csv *.txt *.mat"), MODEL, Label("Table", empty="none: test the mean")
    ] = None,
    contrasts: Annotated[Contrasts, Label(empty="such as: patients - controls")] = None,
    *,
    formula: Annotated[str | None, MODEL, Flag("--formula", "TERMS"), Label(empty="such as: group + age")] = None,
    f_tests: Annotated[TableForm, kinds.TableFile("*.fts *.csv *.txt"), MODEL, Rare, Label("F tests")] = None,
    blocks: Annotated[_Labels, Flag("--blocks", "COLUMN|FILE")] = None,
    whole_blocks: Annotated[bool, MODEL, Rare] = False,
    subjects: Annotated[_Labels, Flag("--subjects", "independent|COLUMN|FILE")] = "auto",
    variance_groups: Annotated[_Labels, Flag("--variance-groups", "pooled|COLUMN|FILE")] = "auto",
    mask: Mask = None,
    uncovered: Annotated[
        Literal["omit", "keep"], MODEL, Rare, Label("Uncovered voxels", {"omit": "leave out", "keep": "take as data"})
    ] = "omit",
    registered: Annotated[bool, MODEL, Rare] = False,
    inference: Inference = ("voxel",),
    n_permutations: Permutations = 5000,
    two_sided: TwoSided = False,
    shuffle: Annotated[Literal["auto", "permute", "flip"], MODEL, Rare, Label("Shuffle by", _SHUFFLES)] = "auto",
    cluster_threshold: ClusterThreshold = None,
    connectivity: Connectivity = None,
    variance_fwhm: Annotated[float, Unit("mm"), INFERENCE, Rare, Label("Var. FWHM")] = 0.0,
    tfce_convention: Annotated[
        Literal["exact", "palm", "randomise"],
        Expects(inference="tfce"),
        INFERENCE,
        Rare,
        Label("TFCE as", _CONVENTIONS),
    ] = "exact",
    atlas: Annotated[Atlas, INFERENCE, Rare] = None,
    check_space: Annotated[CheckSpace, INFERENCE] = True,
    measure: Annotated[
        Literal["mean", "median", "sd", "volume_mm3", "streamlines", "share", "length_mm"], MODEL
    ] = "mean",
    seed: Seed = 0,
    device: Device = "auto",
    client: Client = None,
    progress: Reporter = None,
) -> Result:
    """Test contrasts of a linear model in each voxel, by permutation, with family-wise error control.

    With no design, it tests whether the mean is above zero. Groups may differ in variance, and a subject's several maps
    count as one person's. The maps must be registered to one template.

    Parameters
    ----------
    maps
        One effect or contrast map for each subject, session or run: a 4D image, or several 3D ones. Or the table of
        regions.measure, which is tested region by region and corrected over the regions.
    design
        A participants table with a row for each map, FSL's .mat, or a matrix. By default the mean is tested.
    contrasts
        Such as "patients - controls", weights such as "1 -1 0", or FSL's .con. Semicolons join several into an F test.
    formula
        The table's columns to fit, such as "group + age". By default all, with a mean.
    f_tests
        Which t contrasts to test together: rows of 0 and 1, as in FSL's .fts.
    blocks
        Maps are permuted only within these, such as the subject in paired data: a column, or FSL's .grp.
    whole_blocks
        Permute or flip the blocks as units instead.
    subjects
        Whose each map is. A subject's maps are averaged, or shuffled together, as each contrast needs. auto goes by the
        table's IDs, or else by the maps' names and files. independent counts each map as a person.
    variance_groups
        Groups of maps that may differ in variance, which are tested by Welch's statistic. auto takes the groups that
        each contrast compares. pooled assumes one variance for all.
    mask
        The voxels to test. Those that are NaN in any map, or equal in all, are always left out.
    uncovered
        What becomes of the voxels where some map has no data, such as outside its own mask.
    registered
        Vouch that the maps lie in one space, although their names or outlines say otherwise.
    shuffle
        auto flips signs if the contrast depends on the maps' mean or if variances may differ, and otherwise permutes.
        permute pools the variance.
    variance_fwhm
        Smooth the variance of t contrasts with a Gaussian this wide, which adds power in small groups.
    tfce_convention
        The integral itself, or the steps and scale of another program.
    measure
        The column of a table of regions that is tested. For a connectome, mean stands for its streamlines.

    Returns
    -------
    Result
        The maps ``t`` (or ``F``), ``effect``, ``p_fwe`` (the family-wise p itself, not 1 - p), ``p_uncorrected`` and
        ``p_fdr``; for each further kind of inference its score and corrected p, such as ``tfce`` and ``tfce_p_fwe``;
        ``cluster_labels``; and the tables ``clusters``, ``subject_values``, ``null``, ``design`` and
        ``design_variables``. With several contrasts, each has its own, as in ``age/t``. A table of regions gives
        the table ``regions`` in place of maps and clusters.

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
    table = region_table(maps, measure)
    if table is None and measure != "mean":
        raise MedGPUError("measure is for a table of regions, and these are images. Leave it out.")
    if table is not None:
        _refuse_for_regions(
            inference=inference[1:] or None, variance_fwhm=variance_fwhm or None, mask=mask, atlas=atlas
        )
    group = GroupMaps.of(cast(Images, maps)) if table is None else table.group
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
        analysis = Analysis(
            contrast,
            n_permutations,
            seed,
            two_sided,
            shuffle,
            whole_blocks,
            variance_fwhm,
            cluster_connectivity=connectivity or 26,
            tfce=Tfce(tfce_convention, connectivity or 6) if "tfce" in inference else None,
        )
        fitted, analysis = by_subject(linear, analysis, are_sure=are_sure)
        fitted, analysis = with_variance_groups(fitted, analysis, find=_is_word(variance_groups, "auto"))
        if {"extent", "mass"} & set(inference):
            threshold = cluster_threshold or _cluster_forming_threshold(fitted, analysis)
            analysis = replace(
                analysis,
                extent_threshold=threshold if "extent" in inference else None,
                mass_threshold=threshold if "mass" in inference else None,
            )
        return fitted, analysis

    fitted, analyses = zip(*map(test_of, linear.contrasts), strict=True)
    figures = {"subjects": n_subjects} | ({"maps": volume.n_frames} if n_subjects < volume.n_frames else {})
    regions = None
    inside = as_mask(mask, volume)
    if table is None:
        check = partial(check_one_space, volume, group.members, have_outlines=uncovered == "omit")
        checking = None if registered else in_background(check)
        voxels = Voxels.of(volume, inside)
        if checking is not None:
            checking.result()
        regions = atlas_for(atlas, volume, check_space, record.warn)
        voxels = _voxels_to_test(group, voxels, uncovered, figures, record)
    else:
        causes = table.testable(record, takes_parts=uncovered == "keep")
        voxels = Voxels.of(volume, (causes == "").reshape(volume.grid_shape))
    announce(progress, *_names_of(analyses, of_regions=table is not None, has_atlas=regions is not None))

    settings = {
        "contrasts": {contrast.name: contrast.weights.tolist() for contrast in linear.contrasts},
        "blocks": None if linear.blocks is None else linear.blocks.tolist(),
        "subjects": linear.subjects.tolist(),
        "variance_groups": _recorded(variance_groups, linear.variance_groups),
        "connectivity": connectivity,
    }
    result = analyse(
        volume,
        voxels,
        linear,
        analyses,
        fitted=fitted,
        figures=figures,
        unit=group.unit,
        device=device,
        client=client,
        progress=progress,
        record=record,
        settings=settings,
    )
    result = replace(result, tables=Tables({**result.tables.as_held(), SUBJECTS: subjects_table(group.names, linear)}))
    if table is not None:
        return table.tabulated(result, causes)
    return within_size(with_clusters(with_voxel_values(result, voxels.values, voxels.mask), regions, ALPHA))


def _voxels_to_test(
    group: GroupMaps, voxels: Voxels, uncovered: str, figures: dict[str, int], record: Record
) -> Voxels:
    group.check_not_empty()
    if uncovered == "keep":
        return voxels
    common, figures["voxels_not_covered"] = group.covered_by_all(voxels, record)
    return voxels if common.all() else voxels.among(group.stack, common)


def _refuse_for_regions(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            what = "Cluster or TFCE inference" if name == "inference" else name
            raise MedGPUError(f"{what} needs voxels, which a table of regions does not have. Leave it out.")


def _names_of(analyses: Sequence[Analysis], *, of_regions: bool, has_atlas: bool) -> tuple[list[str], list[str]]:
    """The maps and tables that the result will have."""
    if of_regions:
        own = [prefix + name for prefix in prefixes(analyses) for name in ("null", "regions")]
        return [], ["design", SUBJECTS, VALUES, *own]
    maps, tables = output_names(analyses, [["F"] if each.contrast.is_f else ["t", "effect"] for each in analyses])
    if has_atlas:
        maps.append(ATLAS)
    return maps, [*tables, SUBJECTS, *(prefix + VALUES for prefix in prefixes(analyses))]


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
