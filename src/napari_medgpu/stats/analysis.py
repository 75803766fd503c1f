"""What a group permutation test is asked to do, once the user's tables and options have been interpreted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class Contrast:
    name: str
    weights: np.ndarray
    """(rows, the design's columns). A t contrast has one row."""
    is_f: bool = False


@dataclass(frozen=True, eq=False)
class Design:
    """A linear model, with a row for each map in the maps' order, or for each of their `averaging`."""

    matrix: np.ndarray
    columns: tuple[str, ...]
    contrasts: tuple[Contrast, ...]
    blocks: np.ndarray | None = None
    """Each map's exchangeability block, as an integer."""
    warnings: tuple[str, ...] = ()
    subjects: np.ndarray | None = None
    """Each map's subject, as an integer from 0."""
    variance_groups: np.ndarray | None = None
    """Each map's variance group, as an integer from 0. None pools the variance."""
    averaging: np.ndarray | None = None
    """(rows, maps): the means of maps that are tested in place of the maps themselves."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """What the matrix was made from, as the user gave it: each map's group or covariate, by name."""
    subject_ids: Sequence[str] = ()
    """Each map's ID, if a table gave them."""


@dataclass(frozen=True)
class Tfce:
    """Threshold-free cluster enhancement: the integral over heights h of extent(h)^E h^H."""

    convention: Literal["exact", "palm", "randomise"] = "exact"
    connectivity: int = 6
    height_power: float = 2.0
    extent_power: float = 0.5
    step: float | None = None
    """randomise's step. By default a hundredth of the observed maximum."""
    uncorrected: bool = False
    """Whether to count each voxel's own exceedances too, which takes every shuffle's whole map."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """The test of one contrast. The voxelwise maximum is always tested; None leaves another kind of inference out."""

    contrast: Contrast
    n_permutations: int
    seed: int = 0
    two_sided: bool = False
    shuffle: Literal["auto", "permute", "flip"] = "auto"
    whole_blocks: bool = False
    variance_fwhm: float = 0.0
    extent_threshold: float | None = None
    """In the statistic's own units, as is `mass_threshold`."""
    mass_threshold: float | None = None
    cluster_connectivity: int = 26
    tfce: Tfce | None = None
    equal_variances: bool = True
    """Whether the maps may be taken to have one variance, where there are no variance groups."""
