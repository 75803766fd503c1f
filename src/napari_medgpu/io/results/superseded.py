"""What becomes of a folder's earlier results when another is saved there: none stays stale, and none is lost."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from napari_medgpu.core.result import Result
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.results.outputs import files_in

DESCRIPTION = "result.json"
SIDECARS = (".json", ".bval", ".bvec")

_QUESTION = ("formula", "contrasts", "statistic")
"""The settings that tell a new test of the same images from a repeat."""
_BY_PRODUCTS = frozenset({"mask", "status", "s0", "residual", "aic", "bic", "direction"})
"""The maps that unrelated analyses have in common."""


@dataclass
class Earlier:
    """The fate of the earlier results' files, by their names in `folder`."""

    folder: Path
    left: dict[str, str | None] = field(default_factory=dict)
    """Those that stay, each with the analysis that made it, if that is known."""
    deleted: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    """Those of another analysis that are written over."""
    aside: str = ""
    """The folder within that takes the `moved` ones."""

    def copy_aside(self, stage: Stage) -> None:
        for name in self.moved:
            shutil.copy2(self.folder / name, stage(self.folder / self.aside / name))

    def remove_empty_folders(self) -> None:
        for folder in {(self.folder / name).parent for name in (*self.deleted, *self.moved)} - {self.folder}:
            with suppress(OSError):
                folder.rmdir()

    def warning(self) -> str:
        fates = {
            "were deleted, since this one repeats it without them": self.deleted,
            f"were moved to {self.aside}": [name for name in self.moved if not name.endswith(SIDECARS)],
            "were replaced": self.replaced,
            "stay beside the new ones": self.left,
        }
        return " ".join(
            f"In {self.folder}, files of an earlier analysis {fate}: "
            f"{', '.join(name.removesuffix('.nii.gz') for name in names)}."
            for fate, names in fates.items()
            if names
        )


def file_names(maps: Iterable[str], tables: Iterable[str]) -> list[str]:
    return [*(f"{name}.nii.gz" for name in maps), *(f"{name}.tsv" for name in tables)]


def files_listed_in(made: Mapping[str, Any]) -> list[str]:
    return [*file_names(made["maps"], made["tables"]), *files_in(made.get("outputs", {}))]


def sidecars_of(name: str) -> list[str]:
    return [name.removesuffix(".nii.gz") + ending for ending in SIDECARS if name.endswith(".nii.gz")]


def sort_earlier(
    folder: Path, made: Mapping[str, Any], listed: Collection[str], overwritten: Collection[str], result: Result
) -> Earlier:
    """Decide on each `listed` file. `made` is the folder's description, and `result` replaces the `overwritten` files.

    An analysis is superseded by one of the same operator and model, and by one that replaces a main map of it. Its
    other files would pass for the new one's. A repeat deletes them; otherwise the whole earlier result is moved aside.
    """
    earlier = Earlier(folder)
    if not listed:
        return earlier
    new = _analysis(result.operator, result.settings)
    last = _analysis(made["operator"], made["settings"])
    own = files_listed_in(made)
    main = file_names(made["maps"].keys() - _BY_PRODUCTS, ())
    superseded = {new, last} if any(name in overwritten for name in main) else {new}
    makers = {name: last if name in own else made.get("left_by", {}).get(name) for name in listed}
    others = [name for name in listed if name not in overwritten]
    stale = [name for name in others if makers[name] in superseded and _may_go(folder, name, result.inputs)]
    earlier.left = {name: makers[name] for name in others if name not in stale}

    is_repeat = last == new and made.get("source") == result.source
    is_repeat = is_repeat and all(made["settings"].get(key) == result.settings.get(key) for key in _QUESTION)
    earlier.deleted = [name for name in stale if is_repeat and name in own and not _sidecars_in(folder, name)]
    moved = [name for name in stale if name not in earlier.deleted]
    if last in superseded and not is_repeat and (last != new or any(name in own for name in moved)):
        moved += [DESCRIPTION, *(name for name in overwritten if name in own)]
    earlier.replaced = [name for name in overwritten if name not in moved and makers[name] not in (new, None)]
    earlier.moved = [file for name in moved for file in (name, *_sidecars_in(folder, name))]
    if moved:
        names = (f"earlier-{number}" for number in itertools.count(1))
        earlier.aside = next(name for name in names if not os.path.lexists(folder / name))
    return earlier


def _analysis(operator: str, settings: Mapping[str, Any]) -> str:
    return f"{operator} {settings.get('model', '')}".strip()


def _sidecars_in(folder: Path, name: str) -> list[str]:
    return [sidecar for sidecar in sidecars_of(name) if (folder / sidecar).is_file()]


def _may_go(folder: Path, name: str, inputs: Iterable[Path]) -> bool:
    """An input stays, and so does whatever was linked there by hand."""
    file = folder / name
    is_plain = file.is_file() and file.resolve() == folder.resolve() / name
    return is_plain and not any(path.exists() and path.samefile(file) for path in inputs)
