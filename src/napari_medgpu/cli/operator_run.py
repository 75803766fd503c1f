"""What an operator's command does: check the output, read the files, run, save and report."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from napari_medgpu.cli.operator_command import OperatorCommand, Typed
from napari_medgpu.cli.running import report, run, save, warn
from napari_medgpu.core import kinds
from napari_medgpu.core.operator import Operator
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.io.atomic import check_not_inputs, check_writable
from napari_medgpu.io.images import check_image_name
from napari_medgpu.io.results.folder import check_result_folder, is_result, map_files, preprocessed_scan
from napari_medgpu.io.streaming import streamed
from napari_medgpu.io.streamlines.files import check_streamlines_name, streamlines_file, write_streamlines
from napari_medgpu.pipeline.files import read_files, with_levels_applied, with_texts

_MOST_PRINTED_ROWS = 100


def perform(command: OperatorCommand, typed: Typed) -> None:
    given: Any = typed[command.input.name]
    operator, options = command.chosen(typed, len(given) if command.input.repeats else 1)
    for name, value in options.items():
        operator.options[name].checked(value)
    destination = Path(typed[command.output.name])
    inputs = files_among(operator, {operator.input.name: given, **options})
    if isinstance(operator.input.kind, kinds.ImageFile):
        given = [_scan_named(name) for name in given] if command.input.repeats else _scan_named(given)
    if isinstance(operator.input.kind, kinds.ImageOrStreamlines) and streamlines_file(Path(given)):
        _filter_streamlines(operator, Path(given), destination, options, inputs)
        return
    _check_destination(destination, inputs, is_folder=not operator.is_filter)
    options = read_options(operator, options) | _computing(typed)

    if "out" in operator.options:
        with streamed(Path(given), destination) as stream:
            warn(stream.volume.notes)
            result = run(operator.result, stream.volume, **options, out=stream.out, caution=lambda text: warn([text]))
            stream.save(*result.values())
        report(result, destination)
        return
    images = [Path(name) for name in given] if command.input.repeats else _file_or_word(operator.input.kind, given)
    options |= read_options(operator, {operator.input.name: images})
    into = None if operator.is_filter else (destination, inputs)
    result = run(operator.result, **options, into=into, has_progress="progress" in operator.options)
    save(result, destination, inputs, as_image=operator.is_filter)
    if (table := result.tables.get(operator.method)) is not None:  # a table of the method's own name is its answer
        print(table.head(_MOST_PRINTED_ROWS).to_string(index=False, float_format="{:.4g}".format))


def _scan_named(name: str) -> str:
    return str(preprocessed_scan(Path(name)) or name)


def _file_or_word(kind: kinds.Kind, given: str) -> Path | str:
    """A word, such as a template's name, is left for the operator."""
    return given if isinstance(kind, kinds.ImageFile) and not kind.reading(given) else Path(given)


def _filter_streamlines(
    operator: Operator, source: Path, destination: Path, options: Mapping[str, Any], inputs: list[Path]
) -> None:
    check_streamlines_name(destination)
    check_not_inputs([*inputs, streamlines_file(source) or source], [destination])
    check_writable(destination, is_folder=False)
    save_streamlines(
        operator.call(source, **read_options(operator, options), caution=lambda text: warn([text])), destination
    )


def save_streamlines(lines: Streamlines, destination: Path) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MedGPUWarning)
        write_streamlines(lines, destination)
    warn(str(warning.message) for warning in caught)
    print(f"streamlines: {len(lines)}\nwrote {destination}")


def read_options(operator: Operator, options: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        kind = operator.options[name].kind
        if isinstance(kind, kinds.MaskFile) and value in (kinds.AUTO, kinds.ALL) and value not in kind.words:
            options = {**options, name: Path(value)}  # only a batch has those words for every mask
    notes: list[str] = []
    options = read_files(operator, options, notes)
    warn(notes)
    return with_levels_applied(operator, options)


def files_among(operator: Operator, options: Mapping[str, Any]) -> list[Path]:
    """Whatever exists under a name that was typed, and the images of the results among those."""
    texts: list[str] = []
    may_be_files = {name: value for name, value in options.items() if not operator.options[name].kind.is_recorded}
    with_texts(operator, may_be_files, lambda _, text: texts.append(text))
    paths = [Path(text) for text in texts if os.path.exists(text)]  # noqa: PTH110 - unlike Path.exists, it never raises
    return paths + [file for path in paths if is_result(path) for file in map_files(path) if file.is_file()]


def _computing(typed: Typed) -> dict[str, Any]:
    options = {flag[2:]: typed[flag] for flag in ("--device", "--scheduler") if flag in typed}
    if "--workers" in typed:
        options["workers"] = kinds.Count().from_text("--workers", typed["--workers"])
    return options


def _check_destination(destination: Path, inputs: list[Path], *, is_folder: bool) -> None:
    """Refuse, before the work is done, a destination that cannot be written or is one of the inputs."""
    if is_folder:
        if destination.is_dir() and any(map(destination.samefile, inputs)):
            raise MedGPUError(f"{destination} is an input, and would be overwritten. Choose another output.")
        check_writable(destination, is_folder=True)
        check_result_folder(destination)
    else:
        check_image_name(destination)
        check_not_inputs(inputs, [destination])
        check_writable(destination, is_folder=False)
