"""The options that every permutation test has."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import (
    MODEL,
    Above,
    Between,
    Defining,
    Flag,
    Help,
    Label,
    Needs,
    Rare,
    Section,
)
from napari_medgpu.core.types import (
    TableForm,
)

MOST_PERMUTATIONS = 10_000_000
INFERENCE = Section("Inference")

_FLAGS = {"extent": "--clusters", "mass": "--clusters", "tfce": "--tfce"}
_NEIGHBOURS = {None: "26; 6 for TFCE", 6: "6: faces", 18: "18: edges too", 26: "26: corners too"}


class _Inference(kinds.Several):
    def flags(self, own: Flag) -> list[Flag]:
        return [
            Flag("--tfce", "", "Add threshold-free cluster enhancement."),
            Flag("--clusters", "", "Add cluster extent and mass."),
        ]

    def parsed(self, typed: Mapping[str, Any], inputs: int) -> list[str]:
        return [*self.always, *(kind for kind, flag in _FLAGS.items() if flag in typed)]

    def spelled(self, flag: str, value: Any) -> str:
        return _FLAGS[value]


Inference: TypeAlias = Annotated[
    str | Sequence[str],
    _Inference(("voxel", "extent", "mass", "tfce"), always=("voxel",)),
    INFERENCE,
    Label(titles={"tfce": "TFCE"}),
    Help("Voxelwise inference is always done. Add cluster extent, cluster mass or threshold-free cluster enhancement."),
]
Permutations: TypeAlias = Annotated[
    int,
    Between(1, MOST_PERMUTATIONS),
    INFERENCE,
    Flag("--n-permutations", short="-n"),
    Label("Shuffles", step=1000),
    Help("The number of shuffles, the unshuffled data included. More give more exact p values."),
]
TwoSided: TypeAlias = Annotated[bool, INFERENCE, Label("Two-sided"), Help("Test t contrasts in both directions.")]
ClusterThreshold: TypeAlias = Annotated[
    float | None,
    Above(0),
    Needs(inference=("extent", "mass")),
    INFERENCE,
    Rare,
    Label("Cluster from", empty="p = 0.001"),
    Help("The statistic that a cluster's voxels must exceed. By default that of an uncorrected p of 0.001."),
]
Connectivity: TypeAlias = Annotated[
    Literal[6, 18, 26] | None,
    INFERENCE,
    Rare,
    Label("Neighbours", _NEIGHBOURS),
    Help("The voxels that touch one. By default 26 for clusters and 6 for TFCE."),
]
Contrasts: TypeAlias = Annotated[
    TableForm, kinds.NamedTexts("*.con *.csv *.txt"), Defining, MODEL, Flag("--contrast"), Label("Contrasts")
]
