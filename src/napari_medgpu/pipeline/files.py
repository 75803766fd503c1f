"""The files among an operator's options. Their kinds tell which they are, and how they are read."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from napari_medgpu.core import kinds
from napari_medgpu.core.operator import Operator
from napari_medgpu.core.options import Option
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.tables.text import read_numbers


def with_texts(operator: Operator, options: Mapping[str, Any], change: Callable[[Option, Any], Any]) -> dict[str, Any]:
    """The options with `change(option, text)` in the place of each text or path, however deep it lies."""

    def within(option: Option, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: within(option, item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [within(option, item) for item in value]
        return change(option, value) if isinstance(value, str | Path) else value

    return {name: within(operator.options[name], value) for name, value in options.items()}


def with_files(operator: Operator, options: Mapping[str, Any], change: Callable[[Option, Any], Any]) -> dict[str, Any]:
    """As `with_texts`, for those that name a file."""

    def if_file(option: Option, text: str | Path) -> Any:
        is_file = isinstance(text, Path) or (option.kind.reading(text) and not output_in(text))
        return change(option, text) if is_file else text

    return with_texts(operator, options, if_file)


def output_in(text: object) -> str | None:
    """The name in a text such as "@fa", which stands for that output of an earlier step."""
    return text[1:] if isinstance(text, str) and text.startswith("@") and "." not in text else None


def are_outputs(value: object) -> bool:
    """Whether an input is given as an earlier step's output, or as a list of them."""
    return bool(value) and all(map(output_in, value if isinstance(value, list) else [value]))


def read_files(operator: Operator, options: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """The options with their images and numbers loaded. The readers' warnings are added to `notes`."""

    def read(option: Option, file: str | Path) -> Any:
        reading = option.kind.reading(str(file))
        if reading == "image" or (reading == "image or numbers" and image_suffix(Path(file))):
            image = load(file)
            notes.extend(image.notes)
            return image
        return read_numbers(Path(file)).squeeze() if reading == "image or numbers" else str(file)

    return with_files(operator, options, read)


def with_levels_applied(operator: Operator, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with a mask in the place of each map and its level."""

    def mask_of(given: Mapping[str, Any]) -> Volume:
        if given.keys() != {"image", "above"}:
            raise MedGPUError('A mask with a level is given as {"image": FILE, "above": LEVEL}. Correct the settings.')
        image = given["image"]
        mask: Volume = image.map_of(image.data > given["above"], f"{image.name} above {given['above']:g}")
        return mask

    masks = (name for name in options if isinstance(operator.options[name].kind, kinds.MaskFile))
    return {**options, **{name: mask_of(options[name]) for name in masks if isinstance(options[name], dict)}}
