"""What every analysis command does around its operator: check the output, show progress, save and report."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, overload

import typer

from napari_medgpu.errors import MedGPUWarning

if TYPE_CHECKING:
    from napari_medgpu.result import Result
    from napari_medgpu.volume import Volume

COMPUTING = "Computing"

printed_warnings: set[str] = set()


def options_under(heading: str | None) -> Callable[..., Any]:
    """What declares the options of one section of a command's help."""

    def option(text: str, metavar: str | None = None, *flags: str) -> Any:
        return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=heading)

    return option


option, _computing = options_under(None), options_under(COMPUTING)

Device = Annotated[str, _computing("cpu, cuda, cuda:N, or auto for a GPU if there is one.", "DEVICE", "--device")]
Folder = Annotated[Path, option("The folder for the results.", "DIR", "--output", "-o")]
Mask = Annotated[Path | None, option("Use only the voxels where this image is not 0.")]
RepetitionTime = Annotated[
    float | None, option("Seconds from one volume to the next. By default the sidecar's or the header's.", "S")
]
Workers = Annotated[int | None, _computing("Share the work among N new processes, which take the GPUs in turn.")]
Scheduler = Annotated[str | None, _computing("Share the work among the workers of this Dask scheduler.", "ADDRESS")]
Seed = Annotated[int | None, _computing("The same seed gives the same result. By default 0.")]


@overload
def read(path: Path) -> "Volume": ...
@overload
def read(path: None) -> None: ...
def read(path: Path | None) -> "Volume | None":
    """Load an image, and pass on any warnings about it."""
    from napari_medgpu.io import load

    if path is None:
        return None
    volume = load(path)
    warn(volume.notes)
    return volume


def warn(warnings: Iterable[str]) -> None:
    """Print each warning once in a command: a result repeats those of its input's reader."""
    for text in warnings:
        if text not in printed_warnings:
            printed_warnings.add(text)
            print(f"warning: {text}", file=sys.stderr)


def run(
    operator: Callable[..., "Result"],
    *arguments: Any,
    quiet: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    into: tuple[Path, Sequence[Path | None]] | None = None,
    **options: Any,
) -> "Result":
    """Call an operator under a progress bar. An option of None is left out, so defaults live in the operator alone.

    `into` is the folder that the result will be saved to, and the job's inputs. It is checked as soon as the operator
    has named its outputs.
    """
    from rich.console import Console
    from rich.progress import Progress

    if workers is not None or scheduler is not None:
        from napari_medgpu.batch.workers import connect

        with connect(scheduler, device=options["device"], workers=workers) as client:
            if scheduler is None:  # each new worker sees only its own GPU
                options["device"] = options["device"].partition(":")[0]
            return run(operator, *arguments, quiet=quiet, into=into, **options, client=client)
    console = Console(stderr=True)
    given = {name: value for name, value in options.items() if value is not None}
    with Progress(console=console, transient=True, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task("Working", total=None)

        def progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        def note(text: str) -> None:
            if text and not quiet:
                console.print(text, markup=False, highlight=False, soft_wrap=True)

        progress.note = note  # type: ignore[attr-defined]
        if into is not None:
            from napari_medgpu.io.result_folder import check_result_folder

            progress.expect = partial(check_result_folder, into[0], inputs=into[1])  # type: ignore[attr-defined]
        return operator(*arguments, **given, progress=progress)


def check_destination(destination: Path, inputs: Sequence[Path | None], *, is_folder: bool) -> None:
    """Refuse, before the work is done, a destination that cannot be written or is one of the inputs."""
    from napari_medgpu.io.atomic import check_writable
    from napari_medgpu.io.files import check_image_name
    from napari_medgpu.io.result_folder import check_result_folder

    if not is_folder:
        check_image_name(destination)
        protect(inputs, [destination])
    check_writable(destination, is_folder=is_folder)
    if is_folder:
        check_result_folder(destination)


def protect(inputs: Sequence[Path | None], outputs: Sequence[Path]) -> None:
    """Refuse to write a file over one that was read."""
    from napari_medgpu.io.atomic import check_not_inputs

    check_not_inputs(inputs, outputs)


def save_folder(result: "Result", folder: Path, inputs: Sequence[Path | None]) -> None:
    from napari_medgpu.io.files import save

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MedGPUWarning)
        save(replace(result, inputs=(*result.inputs, *filter(None, inputs))), folder)
    warn(str(warning.message) for warning in caught)
    report(result, folder)


def report(result: "Result", destination: Path) -> None:
    warn(result.warnings)
    for name, value in result.summary.items():
        folder, slash, figure = name.rpartition("/")
        print(
            f"{folder}{slash}{figure.replace('_', ' ')}: {format(value, '.6g') if isinstance(value, float) else value}"
        )
    print(f"{result.seconds:.2f} s on {result.device}; wrote {destination}")
