"""What all commands share: flags for computing, a progress bar, warnings and the report."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, overload

import typer

from napari_medgpu.errors import MedGPUWarning

if TYPE_CHECKING:
    from napari_medgpu.core.result import Result
    from napari_medgpu.core.volume import Volume

COMPUTING = "Computing"

printed_warnings: set[str] = set()


def options_under(heading: str | None) -> Callable[..., Any]:
    """What declares the options of one section of a command's help."""

    def option(text: str, metavar: str | None = None, *flags: str) -> Any:
        return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=heading)

    return option


option = options_under(None)
_computing = options_under(COMPUTING)

Device = Annotated[str, _computing("cpu, cuda, cuda:N, or auto for a GPU if there is one.", "DEVICE", "--device")]
Folder = Annotated[Path, option("The folder for the results.", "DIR", "--output", "-o")]
Workers = Annotated[int | None, _computing("Share the work among N new processes, which take the GPUs in turn.")]
Scheduler = Annotated[str | None, _computing("Share the work among the workers of this Dask scheduler.", "ADDRESS")]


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


def warn(texts: Iterable[str]) -> None:
    """Print each warning once in a command: a result repeats those of its input's reader."""
    for text in texts:
        if text not in printed_warnings:
            printed_warnings.add(text)
            print(f"warning: {text}", file=sys.stderr)


def run(
    operator: Callable[..., "Result"],
    *arguments: Any,
    quiet: bool = False,
    has_progress: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
    into: tuple[Path, Sequence[Path | None]] | None = None,
    **options: Any,
) -> "Result":
    """Call an operator under a progress bar. An option of None is left out, so defaults live in the operator alone.

    `into` is the folder that the result will be saved to, and the job's inputs. It is checked as soon as the operator
    has named its outputs.
    """
    if workers is not None or scheduler is not None:
        from napari_medgpu.pipeline.workers import connect

        device = options.get("device", "auto")
        with connect(scheduler, device=device, workers=workers) as client:
            options["device"] = device if scheduler else device.partition(":")[0]  # a new worker sees only its own GPU
            return run(
                operator, *arguments, quiet=quiet, has_progress=has_progress, into=into, **options, client=client
            )
    given = {name: value for name, value in options.items() if value is not None}
    with _progress_bar(is_shown=sys.stderr.isatty() and not quiet) as progress:

        def note(text: str) -> None:
            if text and not quiet:
                print(text, file=sys.stderr)

        progress.note = note  # type: ignore[attr-defined]
        if into is not None:
            from napari_medgpu.io.results.folder import check_result_folder

            progress.expect = partial(check_result_folder, into[0], inputs=into[1])  # type: ignore[attr-defined]
        return operator(*arguments, **given, **({"progress": progress} if has_progress else {}))


@contextmanager
def _progress_bar(*, is_shown: bool) -> Iterator[Callable[[int, int], None]]:
    """What is printed meanwhile appears above it."""
    if not is_shown:
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True, soft_wrap=True), transient=True) as bar:
        task = bar.add_task("Working", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def protect(inputs: Sequence[Path | None], outputs: Sequence[Path]) -> None:
    """Refuse to write a file over one that was read."""
    from napari_medgpu.io.atomic import check_not_inputs

    check_not_inputs(inputs, outputs)


def save(result: "Result", destination: Path, inputs: Sequence[Path], *, as_image: bool) -> None:
    from napari_medgpu.io import scripting

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MedGPUWarning)
        whole = replace(result, inputs=(*result.inputs, *inputs))
        scripting.save(next(iter(result.values())) if as_image else whole, destination)
    warn(str(warning.message) for warning in caught)
    report(result, destination)


def report(result: "Result", destination: Path) -> None:
    warn(result.warnings)
    for name, value in result.summary.items():
        folder, slash, figure = name.rpartition("/")
        print(
            f"{folder}{slash}{figure.replace('_', ' ')}: {format(value, '.6g') if isinstance(value, float) else value}"
        )
    print(f"{result.seconds:.2f} s on {result.device}; wrote {destination}")
