"""A `Result` as a folder: a NIfTI file for each map, a TSV file for each table, and result.json."""

import json
import math
import os
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from napari_medgpu.compute import in_threads
from napari_medgpu.core.known import Kind
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.tables import Tables
from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.io.atomic import Stage, check_not_inputs, check_writable, writing
from napari_medgpu.io.formats.parts import choose
from napari_medgpu.io.images import as_labels, read_images, write_volume
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.results import outputs
from napari_medgpu.io.results.inputs import input_fields, input_from
from napari_medgpu.io.results.superseded import DESCRIPTION, file_names, files_listed_in, sidecars_of, sort_earlier
from napari_medgpu.io.results.view import View
from napari_medgpu.io.tables.saved import layout_of, read_saved_table, write_table

RESULT_FORMAT = 1
"""The version of a result folder's layout (docs/formats.md)."""

_LARGEST_DESCRIPTION = 1 << 26  # bytes
_FILES_AT_ONCE = 4
_LARGEST_IN_A_THREAD = 1 << 28  # bytes of a map; Ctrl-C stops only the caller's own writing at once
_NUMBER = (int, float)
_NOTHING = type(None)
_MAKING: dict[str, Any] = {"operator": str, "source": str, "version": str, "device": str, "seconds": _NUMBER}
_CONTENTS: dict[str, Any] = {"warnings": list, "settings": dict, "summary": dict, "maps": dict, "tables": list}
_MEANING: dict[str, Any] = {
    "kind": str,
    "description": str,
    "unit": str,
    "threshold": (*_NUMBER, _NOTHING),
    "two_sided": bool,
    "weight": (str, _NOTHING),
    "primary": bool,
}
_NAME = re.compile(r"(?!\.)[^/\\:\x00-\x1f\ud800-\udfff]{1,200}")


def map_path(folder: Path, name: str) -> Path:
    """Where a saved result keeps one of its maps."""
    return folder / f"{name}.nii.gz"


def check_result_folder(
    folder: Path,
    maps: Collection[str] = (),
    tables: Collection[str] = (),
    inputs: Iterable[Path | None] = (),
    others: Collection[str] = (),
) -> None:
    """Refuse a folder where saving these maps and tables would replace an input, or a file that no result there lists.

    Saving makes this check itself. Call it before the work too, with the names that are known by then.
    `others` are the files of further outputs.
    """
    if image_suffix(folder):
        raise MedGPUError(f"{folder} is named like an image, but a result is a folder. Rename it.")
    if unfit := [name for name in (*maps, *tables, *others) if not _stays_inside(name)]:
        raise MedGPUError(f"The result's name {unfit[0]!r} cannot be that of a file in {folder}. Rename it.")
    check_writable(folder, is_folder=True)
    _, listed = _listing(folder)
    present = [name for name in (*file_names(maps, tables), *others) if os.path.lexists(folder / name)]
    check_not_inputs(inputs, [folder / name for name in present])
    # A link was put there by hand, and saving would write through it.
    ours = [name for name in present if not (folder / name).is_symlink() and _is_among(folder, name, listed)]
    foreign = [name for name in present if name not in ours]
    for name in file_names(maps, ()):
        if name not in listed and name not in ours:
            foreign += [sidecar for sidecar in sidecars_of(name) if os.path.lexists(folder / sidecar)]
    if foreign:
        raise MedGPUError(
            f"{folder.absolute()} holds {', '.join(foreign)}, which no earlier result there lists and which would be "
            f"overwritten. Choose another folder, or move {'them' if foreign[1:] else 'it'}."
        )


def write_result(
    result: Result, folder: Path, pause: Callable[[], object] | None = None, *, view: View | None = None
) -> None:
    if image_suffix(folder):
        example = f", or save result[{next(iter(result))!r}]" if result.maps else ""
        raise MedGPUError(f"{folder} is named like an image, but a result is a folder. Rename it{example}.")
    others = outputs.files_in(outputs.described(result.outputs))
    check_result_folder(folder, result.maps, result.tables, result.inputs, others)
    written = [*file_names(result.maps, result.tables), *others]
    made, listed = _listing(folder)
    present = [name for name in listed if os.path.exists(folder / name)]  # noqa: PTH110 - it never raises
    overwritten = [name for name in present if _is_among(folder, name, written)]
    earlier = sort_earlier(folder, made, present, overwritten, result)
    stale = [folder / name for name in (*earlier.deleted, *earlier.moved) if name not in (*overwritten, DESCRIPTION)]
    with writing(folder, stale=stale) as stage:
        earlier.copy_aside(stage)
        _write_files(result, folder, earlier.left, stage, pause, view)
    earlier.remove_empty_folders()
    if message := earlier.warning():
        warnings.warn(message, MedGPUWarning, stacklevel=3)


def _write_files(
    result: Result,
    folder: Path,
    left: dict[str, str | None],
    stage: Stage,
    pause: Callable[[], object] | None,
    view: View | None,
) -> None:
    others = outputs.described(result.outputs)

    def write_map(name: str) -> None:
        item = result.maps[name]
        write_volume(as_labels(item.volume) if item.kind == "labels" else item.volume, map_path(folder, name), stage)

    def write_output(name: str) -> None:
        outputs.SAVERS[others[name]["type"]].write(result.outputs[name], stage(folder / others[name]["file"]))

    files = [*(partial(write_output, name) for name in others), *(partial(write_map, name) for name in result.maps)]
    are_small = all(item.data.nbytes <= _LARGEST_IN_A_THREAD for item in result.values())
    are_small &= not any(isinstance(output, Streamlines) for output in result.outputs.values())
    in_threads(lambda write: write(), files, most=_FILES_AT_ONCE if are_small else 1)
    tables = {name: result.tables.columns(name) for name in result.tables}
    for name, table in tables.items():
        write_table(table, stage(folder / f"{name}.tsv"), pause)
    meaning = [field.name for field in fields(Map) if field.name != "volume"]
    description = {
        "format": RESULT_FORMAT,
        **{key: getattr(result, key) for key in (*_MAKING, "warnings")},
        "settings": dict(result.settings),
        "summary": dict(result.summary),
        "maps": {name: {key: getattr(item, key) for key in meaning} for name, item in result.maps.items()},
        "tables": list(result.tables),
        "layouts": {name: layout_of(table) for name, table in tables.items()},
        "input": input_fields(result),
        **({"outputs": others} if others else {}),
        **({"view": view.as_fields()} if view else {}),
        **({"left_behind": list(left), "left_by": left} if left else {}),
    }
    text = json.dumps(description, indent=2, allow_nan=False)
    stage(folder / DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def is_result(path: Path) -> bool:
    """Whether `path` is a saved result, its result.json, or the folder of one of its contrasts."""
    folder, prefix = _locate(path)
    try:
        with (folder / DESCRIPTION).open("rb") as file:
            start = file.read(4096)
    except (OSError, ValueError):
        return False
    # A damaged one counts, so that reading it can say what is wrong. Another program's does not.
    return bool(prefix) or folder != path or b'"operator"' in start or any(folder.glob("*.nii.gz"))


def read_result(path: Path, *, only: Collection[str] | None = None) -> Result:
    """A saved result, or what belongs to one contrast if `path` is its folder. `only` names maps and tables to read."""
    folder, prefix = _locate(path)
    made = _description(folder)

    def is_wanted(name: str) -> bool:
        return (only is None or name in only) and _belongs(name, prefix)

    maps = {name: _read_map(folder, name, meaning) for name, meaning in made["maps"].items() if is_wanted(name)}
    for name, item in maps.items():
        if item.weight in maps and maps[item.weight].volume.shape != item.volume.grid_shape:
            raise MedGPUError(f"The maps {name} and {item.weight} in {folder} differ in shape. Save the result again.")
    layouts = made.get("layouts", {})
    tables = filter(is_wanted, made["tables"])
    others = made.get("outputs", {}).items()
    return Result(
        maps=ReadOnly(maps),
        tables=Tables({name: read_saved_table(folder / f"{name}.tsv", layouts.get(name)) for name in tables}),
        outputs=ReadOnly({name: outputs.read_output(folder, entry) for name, entry in others if is_wanted(name)}),
        summary=ReadOnly(made["summary"]),
        warnings=tuple(made["warnings"]),
        settings=ReadOnly(made["settings"]),
        **{key: made[key] for key in _MAKING},
        **made["input"],
    )


def map_files(path: Path) -> list[Path]:
    """The files of the maps that `read_result` would read."""
    folder, prefix = _locate(path)
    return [map_path(folder, name) for name in _description(folder)["maps"] if _belongs(name, prefix)]


def preprocessed_scan(path: Path) -> Path | None:
    """The scan's file, if `path` is the saved result of a preprocessing."""
    if not is_result(path):
        return None
    folder = _locate(path)[0]
    made = _description(folder)
    scans = (map_path(folder, name) for name, meaning in made["maps"].items() if meaning["primary"])
    return next(scans, None) if made["operator"].endswith(".preprocess") else None


def _belongs(name: str, prefix: str) -> bool:
    return "/" not in name or name.startswith(prefix)


def read_view(path: Path) -> View:
    """How a saved result was left. A contrast's own folder shows that contrast."""
    folder, prefix = _locate(path)
    view = View.from_fields(_description(folder).get("view"))
    if prefix and prefix != view.contrast:
        return replace(view, contrast=prefix, crosshair_mm=None, limits=None, label=None)
    return view


def _locate(path: Path) -> tuple[Path, str]:
    """The folder that holds result.json, and the prefix of the contrast whose folder `path` is."""
    if path.name.lower() == DESCRIPTION and not os.path.isdir(path):  # noqa: PTH112 - it never raises
        return path.parent, ""
    if os.path.isdir(path) and not os.path.exists(path / DESCRIPTION):  # noqa: PTH110, PTH112
        whole = Path(os.path.abspath(path))  # noqa: PTH100 - links stay
        try:
            if any(name.startswith(f"{whole.name}/") for name in _description(whole.parent)["maps"]):
                return whole.parent, f"{whole.name}/"
        except MedGPUError:
            pass
    return path, ""


def _description(folder: Path) -> dict[str, Any]:
    """What result.json says, once every field is known to be of its kind."""
    file = folder / DESCRIPTION

    def damaged(cause: str) -> MedGPUError:
        return MedGPUError(f"{file} was changed or cut short: {cause}. Save the result again, or open its maps singly.")

    def check(given: Any, kinds: dict[str, Any], owner: str) -> None:
        for key, kind in kinds.items():
            value = given.get(key, ...) if isinstance(given, dict) else ...
            if not isinstance(value, kind) or (isinstance(value, _NUMBER) and not abs(value) < math.ldexp(1, 1000)):
                raise damaged(f"{owner} has no proper {key}")

    try:
        if file.stat().st_size > _LARGEST_DESCRIPTION or not file.is_file():
            raise ValueError
        made = json.loads(file.read_bytes())
    except OSError as error:
        raise MedGPUError(
            f"{file} cannot be read: {error.strerror}. Give a folder that a result was saved to."
        ) from None
    except (ValueError, RecursionError):
        raise damaged("it is no JSON") from None
    check(made, {"format": int}, "it")
    if made["format"] > RESULT_FORMAT:
        raise MedGPUError(f"{file} is in format {made['format']}, of a later napari-medgpu. Upgrade to read it.")
    check({"layouts": {}, "outputs": {}} | made, _MAKING | _CONTENTS | {"layouts": dict, "outputs": dict}, "it")
    for name, entry in made.get("outputs", {}).items():
        check(entry, {"type": str, "file": str}, f"the output {name!r}")
    others = outputs.files_in(made.get("outputs", {}))
    if unfit := [name for name in (*made["maps"], *made["tables"], *others) if not _stays_inside(name)]:
        raise damaged(f"{str(unfit[0])[:60]!r} is no name of a file in its folder")
    if not all(isinstance(text, str) for text in made["warnings"]):
        raise damaged("its warnings are not text")
    for name, meaning in made["maps"].items():
        check(meaning, _MEANING, f"the map {name}")
        if meaning["kind"] not in get_args(Kind) or meaning["weight"] not in (None, *made["maps"]):
            raise damaged(f"the map {name} has an unknown kind or weight")
    for name, layout in made.get("layouts", {}).items():
        check(layout, {"rows": int, "types": dict}, f"the table {name!r}")
    try:
        made["input"] = input_from(made.get("input", {}))
    except (MedGPUError, ValueError, TypeError, KeyError, AttributeError, OverflowError, zlib.error):
        raise damaged("its record of the input is not whole") from None
    return made


def _read_map(folder: Path, name: str, meaning: dict[str, Any]) -> Map:
    file = map_path(folder, name)
    if not os.path.isfile(file):  # noqa: PTH113 - it never raises
        raise MedGPUError(f"{file} is missing from the result. Copy the whole folder again.")
    volume = replace(choose(read_images(file), None, str(file)), name=name)
    if meaning["kind"] == "direction" and volume.shape[0] != 3:
        raise MedGPUError(f"{file} does not hold the three parts of a direction. Save the result again.")
    item = Map(volume, **{key: meaning[key] for key in _MEANING})
    return item if item.kind == "image" else replace(item, volume=volume.knowing(meaning=item.meaning))


def _stays_inside(name: object) -> bool:
    return isinstance(name, str) and all(_NAME.fullmatch(part) for part in name.split("/"))


def _listing(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """The folder's result.json, and the maps and tables that it lists, with those of still earlier analyses."""
    file = folder / DESCRIPTION
    if not os.path.lexists(file):
        return {}, []
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_DESCRIPTION:
            raise ValueError
        made = json.loads(file.read_bytes())
        if made["format"] > RESULT_FORMAT or "operator" not in made:
            raise ValueError
        parts = [made.setdefault("settings", {}), made.get("left_by", {}), made["maps"]]
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError
        listed = dict.fromkeys([*made.get("left_behind", ()), *files_listed_in(made)])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise MedGPUError(
            f"{file} would be overwritten, but it is damaged, another program's, or of a later napari-medgpu. "
            "Move it, or choose another folder."
        ) from None
    return made, list(filter(_stays_inside, listed))


def _is_among(folder: Path, name: str, names: Collection[str]) -> bool:
    """Whether the existing file `name` is one of `names`, as it is under another case on Windows and macOS."""
    alike = (folder / other for other in names if other.casefold() == name.casefold())
    return name in names or any(path.exists() and path.samefile(folder / name) for path in alike)
