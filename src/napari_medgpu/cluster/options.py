"""The options that several clusterings have."""

import re
from typing import Annotated, Literal, TypeAlias

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Between, Flag, Help, Label, Needs, Not, Rare, When
from napari_medgpu.core.types import Images, Mask
from napari_medgpu.errors import MedGPUError

MOST_CLUSTERS = 65_535

_METRICS = {"euclidean": "Euclidean", "axial": "between axes", "subspace": "from a subspace"}


class Counts(kinds.Kind):
    """One number or several."""

    metavar = "K"

    def described(self) -> str:
        return "one whole number or several"

    def from_text(self, flag: str, text: str) -> int | list[int]:
        if kinds.is_whole_number(text):
            return int(text)
        ranges = [re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", piece) for piece in text.split(",")]
        ends = [(int(match[1]), int(match[2] or match[1])) for match in ranges if match]
        if len(ends) < len(ranges) or any(last < first for first, last in ends):
            raise MedGPUError(
                f"{flag} must be a number, a rising range such as 2-12, or a list such as 4,8,16, not {text!r}."
            )
        return sorted({number for first, last in ends for number in range(first, last + 1)})


Features: TypeAlias = Annotated[
    Images, Flag("", "IN"), Label("Images"), Help("One image, or several on one grid. Each frame of each is a feature.")
]
Clusters: TypeAlias = Annotated[int, Between(1, MOST_CLUSTERS), Help("The number of clusters.")]
Voxels: TypeAlias = Annotated[
    Mask, kinds.MaskAboveLevel(), Help("The voxels to cluster. Those with a NaN or infinite value are always left out.")
]
AutoMask: TypeAlias = Annotated[
    bool,
    Rare,
    Label("Narrow the mask"),
    Help("Also leave out the voxels that an input does not cover, and for parcels the air around the head."),
]
Distance: TypeAlias = Annotated[
    Literal["euclidean", "correlation", "axial", "subspace"],
    Label("Distance", _METRICS),
    Help(
        "Squared Euclidean; 1 - r, for time courses; the squared sine between directions whose sign means nothing; or "
        "the squared residual from a cluster's own principal components (clustered PCA)."
    ),
]
Components: TypeAlias = Annotated[
    int | None, Needs(metric="subspace"), Label(start=2), Help("How many principal components each cluster has.")
]
PositionWeight: TypeAlias = Annotated[
    float,
    When(metric=Not("subspace")),
    Rare,
    Help("Adds to the distance the square of this times a voxel's distance in mm from the cluster's centroid."),
]
Iterations: TypeAlias = Annotated[int, Rare, Label("Most iterations", step=50), Help("The most iterations of a start.")]
Tolerance: TypeAlias = Annotated[
    float | None,
    Rare,
    Label("Tolerance", empty="automatic"),
    Help(
        "Stop when the centres' summed squared movement is at most this share of the features' mean variance, or when "
        "subspaces' error falls by at most this share. By default 1e-4, or less while over 2% of the labels change."
    ),
]
Restarts: TypeAlias = Annotated[int, Rare, Help("The number of starts, of which the one with the least error is kept.")]
