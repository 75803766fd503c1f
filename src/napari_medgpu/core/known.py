"""What is known of an image beyond its values and its place: whose it is, what it shows, and what was done to it.

Operators choose their defaults by it and add to it. It travels with a `Volume` through files, layers and batches.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

Kind: TypeAlias = Literal["image", "scalar", "statistic", "p", "fraction", "direction", "labels"]
Frames: TypeAlias = Literal["time", "diffusion", "channels"]
Action: TypeAlias = Literal[
    "smoothed",  # details: fwhm_mm, if it is known
    "denoised",  # details: sigma; floor_removed, whether the Rician floor is gone
    "unrung",  # Gibbs ringing was removed
    "convolved",
    "resampled",
    "registered",  # it was carried into the space of another image
    "masked",  # the voxels outside the brain were cleared
    "unwarped",  # the distortion along the phase-encoding axis was corrected
    "bias-corrected",  # the coils' shading was divided out
    "motion-corrected",
    "slices-replaced",  # slices that had lost signal were replaced by predictions
    "slice-time-corrected",
    "detrended",  # slow drift was removed
    "band-passed",  # fast changes were removed too
    "cleaned",  # confounds were regressed out
    "analysed",  # the image is a map that an analysis made
]

_DIGEST_MARK = "#"


@dataclass(frozen=True)
class Step:
    """One thing that was done to an image.

    Attributes
    ----------
    action : str
        Such as ``"smoothed"``, ``"denoised"`` or ``"detrended"``.
    by : str
        The operator, such as ``"filters.smooth"``, or ``"another tool"``.
    details : mapping
        A few numbers and choices, such as ``fwhm_mm``. It never holds the name of a file or a person.
    """

    action: Action
    by: str
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Meaning:
    """What the values of a map are. The fields are those of a result's `Map`."""

    kind: Kind
    description: str = ""
    unit: str = ""
    threshold: float | None = None
    two_sided: bool = False


@dataclass(frozen=True, eq=False)
class Known:
    """Each field is empty or None where nothing is known."""

    entities: Mapping[str, str] = field(default_factory=dict)
    """BIDS's, such as {"sub": "01", "run": "2", "space": "T1w"}. Compare subjects and sessions by `identity`."""
    frames: Frames | None = None
    """What the fourth axis runs through."""
    meaning: Meaning | None = None
    covered: np.ndarray | None = None
    """True where the image has data, on its grid. Read it through `Volume.covered`, which checks that it holds."""
    n_values: int = 0
    """How many covered voxels were not 0 when `covered` was set."""
    is_in_mask: bool = False
    """Whether `covered` is the mask that a step was given or found, and not just the field of view."""
    mask: np.ndarray | None = None
    """The mask that a step was given; there may be data outside it. Read it through `Volume.remembered_mask`."""
    history: tuple[Step, ...] = ()
    members: tuple["Known", ...] = ()
    """For a stack of images: what is known of each frame."""
    label_names: Mapping[int, str] = field(default_factory=dict)
    """For labels: the name of each region, by its label. The names are a user's text."""

    @property
    def kind(self) -> Kind | None:
        return None if self.meaning is None else self.meaning.kind

    @property
    def quantity(self) -> str | None:
        """Words that are equal for maps that can go into one group, such as "scalar map in %"."""
        if (meaning := self.meaning) is None:
            return None
        quantity = f"{meaning.kind} map{f' in {meaning.unit}' if meaning.unit else ''}"
        if any(step.by == "dmri.fit" for step in self.steps("analysed")):  # a contrast's description may differ
            quantity += f" ({meaning.description})"
        return quantity

    @property
    def space(self) -> str | None:
        return self.entities.get("space")

    @property
    def smoothed_mm(self) -> float:
        """The width of all the smoothing whose width is known."""
        return math.hypot(*(step.details.get("fwhm_mm", 0.0) for step in self.steps("smoothed")))

    @property
    def floor_removed(self) -> bool:
        """Whether a denoiser has taken away the Rician noise floor."""
        return any(step.details.get("floor_removed") for step in self.steps("denoised"))

    @property
    def has_mask(self) -> bool:
        """Whether `covered`, if there is one, is a mask, with the voxels outside it cleared or not."""
        return self.is_in_mask or bool(self.steps("masked"))

    def steps(self, *actions: Action) -> tuple[Step, ...]:
        """The steps of the history that did one of these things."""
        return tuple(step for step in self.history if step.action in actions)

    def after(self, action: Action, by: str, **details: Any) -> "Known":
        """Add a step to the history. A map keeps its kind. Only moving it leaves its threshold valid."""
        meaning = self.meaning
        if meaning is not None and action not in ("resampled", "registered"):
            meaning = replace(meaning, threshold=None)
        names = {} if action in ("smoothed", "denoised", "convolved") else self.label_names
        mask = None if action in ("resampled", "registered", "unwarped", "motion-corrected") else self.mask
        history = (*self.history, Step(action, by, details))
        return replace(self, meaning=meaning, mask=mask, history=history, label_names=names)

    def of_new_quantity(self) -> "Known":
        """What still holds for a map that is computed from this image."""
        return Known(entities=self.entities, history=self.history)

    def identity(self, entity: str) -> str | None:
        """A key that is equal for two images of one subject ("sub") or session ("ses"), and that names nobody."""
        label = self.entities.get(entity)
        if label is None or label.startswith(_DIGEST_MARK):
            return label
        return _DIGEST_MARK + hashlib.sha256(label.encode(errors="replace")).hexdigest()[:12]


def of_stack(members: Sequence[Known]) -> Known:
    """What is known of several images as the frames of one: what all share, and each frame's own."""
    first = members[0]
    shared = {
        key: label
        for key, label in first.entities.items()
        if all(member.identity(key) == first.identity(key) for member in members)
    }
    history = tuple(step for step in first.history if all(step in member.history for member in members))
    return Known(entities=shared, history=history, members=tuple(members))
