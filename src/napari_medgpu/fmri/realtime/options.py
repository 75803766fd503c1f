"""The options that a session shares with `follow_scan`."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import MODEL, Above, Between, Flag, Help, Label, Needs, Not, Rare, Section, Unit, When
from napari_medgpu.core.types import (
    Image,
    Images,
    Mask,
    TableForm,
)
from napari_medgpu.fmri.options import TablePerRun, Width
from napari_medgpu.stats.options import Contrasts

SOURCE = Section("Source")
FEEDBACK = Section("Feedback")

_FOR_A_CLASSIFIER = When(classify=Not(None))

LiveContrast: TypeAlias = Annotated[
    Contrasts,
    Label("Contrast", empty="such as: faces - houses"),
    Help('Such as "faces - houses". By default each condition is compared with rest. Without events there is no map.'),
]
Volumes: TypeAlias = Annotated[
    int | None,
    Between(2, 100_000),
    SOURCE,
    Rare,
    Label("Volumes", empty="not known"),
    Help("The run's planned length, after which the session ends. Without it, a run may have up to 8,193 volumes."),
]
Voxels: TypeAlias = Annotated[
    Mask,
    kinds.MaskFile(("auto",)),
    MODEL,
    Label(titles={None: "none: all voxels", "auto": "find the brain"}),
    Help("The voxels to analyse. auto finds the brain in the reference."),
]
Motion: TypeAlias = Annotated[
    bool, MODEL, Rare, Label("Align"), Help("Correct head motion. Turn it off if the scanner has done so.")
]
Smoothing: TypeAlias = Annotated[
    Width, MODEL, Rare, Help("The width of the smoothing. By default 6, or two voxels for a small head.")
]
NoiseModel: TypeAlias = Annotated[
    Literal["ar", "ols"],
    MODEL,
    Rare,
    Label("Noise", {"ar": "prewhitened", "ols": "taken as white"}),
    Help("Prewhiten the fit, or take the noise to be white. With ols the threshold holds no error rate."),
]
Region: TypeAlias = Annotated[
    Image | None,
    FEEDBACK,
    Help("Labels. Each one's percent signal change is reported, against the latest 20 s of rest."),
]
Delay: TypeAlias = Annotated[
    float,
    Unit("s"),
    FEEDBACK,
    Rare,
    Help("By how much the signal lags the events, for the baseline and the classifier."),
]
Classes: TypeAlias = Annotated[
    str | Sequence[str] | None,
    FEEDBACK,
    Flag("--classify", "NAMES"),
    Label(empty="such as: faces, houses, rest"),
    Help('The conditions that a classifier is to tell apart, such as "faces, houses" or "task, rest".'),
]
TrainSeconds: TypeAlias = Annotated[
    float | None,
    Above(0),
    Unit("s"),
    _FOR_A_CLASSIFIER,
    FEEDBACK,
    Label("Train for", empty="not on this run"),
    Help("The classifier learns from the first so many seconds, and labels each later volume."),
]
TrainRuns: TypeAlias = Annotated[
    Images | None,
    _FOR_A_CLASSIFIER,
    FEEDBACK,
    Flag("--train-run", "BOLD"),
    Label("Train on", empty="no earlier run"),
    Help("Earlier runs on the same grid to learn from, as they came from the scanner."),
]
TrainEvents: TypeAlias = Annotated[
    TableForm,
    TablePerRun(),
    Needs(train_runs=Not(None)),
    FEEDBACK,
    Label("Their events", empty="as this run's"),
    Help("The events of all the earlier runs, or of each. By default they are this run's."),
]
