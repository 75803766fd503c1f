"""What an analysis returns."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.core.gradients import Gradients
from napari_medgpu.core.known import Kind, Meaning, Step
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.tables import AnyTable, Tables
from napari_medgpu.core.volume import Volume
from napari_medgpu.version import __version__

if TYPE_CHECKING:
    from napari_medgpu.core.transform import Transform


@dataclass(frozen=True, eq=False)
class Map:
    """A map and what it means, which is all that showing or saving it needs."""

    volume: Volume
    kind: Kind
    """`image` is a filtered scan. A `direction` has three frames: a unit vector's x, y and z in RAS axes."""
    description: str
    unit: str = ""
    threshold: float | None = None
    """The value from which a statistic is significant, or up to which a p value is. A count is drawn only above it."""
    two_sided: bool = False
    """Whether the threshold holds for a statistic's negative values too."""
    weight: str | None = None
    """The name of the map that sets the brightness of a direction's colour."""
    primary: bool = False
    """Whether it is visible when the result is first shown."""

    @property
    def meaning(self) -> Meaning:
        return Meaning(self.kind, self.description, self.unit, self.threshold, self.two_sided)


@dataclass(frozen=True, eq=False, repr=False)
class Result(Mapping[str, Volume]):
    """Named maps and tables, with how they were made. ``result["t"]`` is a `Volume`; iterating gives the names.

    Attributes
    ----------
    maps : mapping
        For each name, the map's `kind`, `description`, `unit` and `threshold`.
    tables : mapping of pandas.DataFrame
    summary : mapping
        Single figures, such as a critical value or the number of voxels.
    warnings : tuple of str
    operator, source : str
        The function that made it, such as ``"fmri.group_test"``, and the name of its input.
    settings : mapping
        The options that decide the numbers, with the seed if there is one.
    version, device : str
    seconds : float
        From the call to the result.
    mask : Volume or None
        The voxels that were analysed, if a mask was given or found.
    gradients : Gradients or None
        The diffusion weighting of the input, as it was used.
    history : tuple
        What had been done to the input: steps with an `action`, who it was done `by`, and `details`.
    outputs : mapping
        What is neither a map nor a table, by name.
    """

    maps: Mapping[str, Map]
    tables: Tables
    summary: Mapping[str, Any]
    warnings: tuple[str, ...]
    operator: str
    source: str
    settings: Mapping[str, Any]
    version: str
    device: str
    seconds: float
    _: KW_ONLY
    mask: Volume | None = None
    gradients: Gradients | None = None
    history: tuple[Step, ...] = ()
    outputs: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Path, ...] = ()
    """The files of the images that were analysed, which saving must not replace. Private, and never saved."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        object.__setattr__(self, "tables", Tables(self.tables))  # `dataclasses.replace` may give any mapping

    @property
    def transform(self) -> "Transform":
        """The transform that a registration found."""
        if "transform" not in self.outputs:
            raise AttributeError(f"A result of {self.operator} has no transform.")
        transform: Transform = self.outputs["transform"]
        return transform

    def __getitem__(self, name: str) -> Volume:
        return self.maps[name].volume

    def __iter__(self) -> Iterator[str]:
        return iter(self.maps)

    def __len__(self) -> int:
        return len(self.maps)

    def __repr__(self) -> str:
        tables = f"; tables {', '.join(self.tables)}" if self.tables else ""
        warnings = "".join(f"\n  warning: {text}" for text in self.warnings)
        made = f"{self.seconds:.2f} s on {self.device}"
        return f"<Result of {self.operator}: maps {', '.join(self)}{tables}; {made}{warnings}>"


def announce(progress: object, maps: Iterable[str], tables: Iterable[str] = ()) -> None:
    """Tell the caller of an operator which maps and tables will come, so that it can refuse a folder before the work.

    A `progress` callback listens by having an ``expect`` attribute.
    """
    if (expect := getattr(progress, "expect", None)) is not None:
        expect(list(maps), list(tables))


@dataclass
class Record:
    """Made at the start of an operator: times it, collects its warnings, and ends in its `Result`."""

    operator: str
    warnings: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)
    inputs: list[Path] = field(default_factory=list)
    """The files of the images that were stacked into the source."""
    shared_settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the maps of a group must agree in. Each map carries them, so they name no file or person."""

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def result(
        self,
        source: Volume,
        maps: Iterable[Map],
        *,
        device: str,
        settings: Mapping[str, Any] | None = None,
        summary: Mapping[str, Any] | None = None,
        tables: Mapping[str, AnyTable] | None = None,
        outputs: Mapping[str, Any] | None = None,
        mask: np.ndarray | None = None,
        gradients: Gradients | None = None,
    ) -> Result:
        """Each map goes by its volume's name. `settings` and `summary` must hold only what JSON can.

        `@operator` records the plain options, so `settings` are only those that the operator worked out.

        `mask` is the voxels that were analysed, on the grid of `source`. `gradients` stand in for its own.
        """
        return Result(
            maps=ReadOnly({item.volume.name: self._described(item) for item in maps}),
            tables=Tables(tables or {}),
            summary=ReadOnly(summary or {}),
            warnings=tuple(dict.fromkeys([*source.notes, *self.warnings])),
            operator=self.operator,
            source=source.name,
            settings=ReadOnly(settings or {}),
            version=__version__,
            device=device,
            seconds=time.perf_counter() - self.started,
            mask=None if mask is None else source.map_of(mask.astype(np.uint8), "mask"),
            gradients=source.gradients if gradients is None else gradients,
            history=source.history,
            outputs=ReadOnly(outputs or {}),
            inputs=tuple(filter(None, [source.origin, *self.inputs])),
        )

    def _described(self, item: Map) -> Map:
        """Make a map's volume carry its meaning, so that it keeps it away from the result."""
        if item.kind == "image":
            return item
        details = {"settings": self.shared_settings} if self.shared_settings else {}
        analysed = item.volume.after("analysed", self.operator, **details)
        return replace(item, volume=analysed.knowing(meaning=item.meaning))
