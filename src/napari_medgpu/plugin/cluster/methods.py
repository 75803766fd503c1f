"""What the panel can do: for each method, its operator and the inputs of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from napari.layers import Image

from napari_medgpu.plugin.cluster.inputs import Counts, Folder
from napari_medgpu.plugin.fields import Amount, Choice, Count, Field, Seed, Switch
from napari_medgpu.plugin.from_layers import VECTORS_KEY


@dataclass(frozen=True)
class Method:
    title: str
    about: str
    suits: Callable[[Image], int]
    """How well a layer does as its input. With 0 it is of no use."""
    usual: Sequence[Field]
    rare: Sequence[Field] = ()

    @property
    def fields(self) -> list[Field]:
        return [*self.usual, *self.rare]


def methods() -> dict[str, Method]:
    """By their names in `mg.cluster`. Each has its own fields, since the defaults differ."""
    smoothness = "How much a voxel's neighbours sway it. Lower it to keep thin structures; with 0 they play no part."
    settled = "The fit ends when an iteration moves at most this share of the volume between classes."
    return {
        "tissues": Method(
            "Tissues",
            "Soft classes from a T1, or from several images such as FA and MD. Give a brain mask.",
            lambda layer: _is_grey(layer) * (1 + (layer.ndim < 4)),
            [
                Count("k", "Tissues", "How many classes to find, not counting the background.", least=2),
                Amount("smoothness", "Smoothness", smoothness),
            ],
            [_most_iterations(), Amount("tol", "Tolerance", settled), Seed()],
        ),
        "parcels": Method(
            "Parcels",
            "Regions whose time courses correlate. Correct the run's motion first.",
            lambda layer: _is_grey(layer) * (layer.ndim == 4),
            [
                Count("k", "Parcels", "How many regions to find.", step=10, start=100),
                _position("Raise it for rounder parcels; 0 gives networks.", "automatic"),
                Switch("connected", "Connected", "Make each parcel one piece."),
            ],
            [
                Choice(
                    "detrend",
                    "Drift",
                    "By default it is ignored in an fMRI run that has not been detrended.",
                    {"to suit the run": None, "ignore it": True, "keep it": False},
                ),
                *_search(),
            ],
        ),
        "directions": Method(
            "Fibre directions",
            "Groups of like axes in a diffusion fit's direction layer. Keep to an FA above about 0.25.",
            lambda layer: 2 * holds_directions(layer) or (layer.ndim == 4 and layer.level_shapes[0][0] == 3),
            [_clusters(3), _position("It parts parallel bundles: at 0.02, 25 mm count as much as 30 degrees.")],
            _search(),
        ),
        "compress": Method(
            "Compression",
            "Rebuilds each voxel from its cluster's mean and, if you ask, a few principal components.",
            _any_scan,
            [
                _clusters(32),
                Count("components", "Components", "0 is vector quantisation, and more is clustered PCA.", least=0),
            ],
            _search(),
        ),
        "sweep": Method(
            "Choosing k",
            "Runs k-means for several numbers of clusters, and plots how well each does.",
            _any_scan,
            [Counts("k", "Clusters", "The numbers of clusters to try."), *_distance()],
            [
                _position("With 0, position plays no part."),
                Choice(
                    "split",
                    "Stability over",
                    "The halves that are clustered apart, and should agree.",
                    {"half the voxels": "voxels", "half the run": "frames"},
                ),
                Count("samples", "Sample", "The silhouette is measured on this many voxels.", least=10, step=500),
                *_search(),
            ],
        ),
        "kmeans": Method(
            "Plain k-means",
            "Groups voxels by their values in all frames and images, which are not rescaled.",
            _any_scan,
            [_clusters(3), *_distance()],
            [
                _position("With 0, position plays no part."),
                Choice("init", "Start", "How the centres start.", {"k-means++": "k-means++", "by splitting": "lbg"}),
                Choice(
                    "assignment",
                    "Search by",
                    "How the nearest centres are found, which changes the speed but no label.",
                    {"the faster way": "auto", "brute force": "brute-force", "kd-tree": "kd-tree"},
                ),
                *_search(),
            ],
        ),
        "predict": Method(
            "Saved centres",
            "Labels new data by the centres of a saved k-means. Give the same features, in the same units.",
            _any_scan,
            [Folder("fitted", "Centres", "The folder that a k-means result was saved to", "a saved result")],
        ),
    }


def holds_directions(layer: Image) -> bool:
    return VECTORS_KEY in layer.metadata


def _is_grey(layer: Image) -> bool:
    return not layer.rgb


def _any_scan(layer: Image) -> int:
    return 1 + _is_grey(layer)


def _clusters(start: int) -> Field:
    return Count("k", "Clusters", "How many groups to find.", start=start)


def _position(advice: str, when_empty: str = "") -> Field:
    return Amount("position_weight", "Position weight", f"How much a millimetre counts. {advice}", when_empty)


def _distance() -> list[Field]:
    tip = "Correlation suits time courses, and axes suit directions. Subspaces are clustered PCA."
    kinds = {"Euclidean": "euclidean", "correlation": "correlation", "between axes": "axial"}
    return [
        Choice("metric", "Distance", tip, kinds | {"from a subspace": "subspace"}),
        Count("components", "Components", "How many principal components each cluster has.", start=2),
    ]


def _most_iterations() -> Field:
    return Count("max_iter", "Most iterations", "A start ends after this many iterations.", step=50)


def _search() -> list[Field]:
    return [
        Count("restarts", "Restarts", "The best of this many starts is kept."),
        _most_iterations(),
        Amount(
            "tol", "Tolerance", "A start ends when the centres move less than this, relative to the data.", "automatic"
        ),
        Seed(),
    ]
