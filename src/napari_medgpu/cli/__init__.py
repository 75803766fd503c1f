"""The `medgpu` command. Each command imports what it needs when it runs, so that help appears at once."""

import atexit
import gc
import io
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import typer

from napari_medgpu.cli import batch, compiling, convert, figure, tools
from napari_medgpu.cli.fsl import bedpostx, randomise
from napari_medgpu.cli.help import Command
from napari_medgpu.cli.running import printed_warnings
from napari_medgpu.cli.start import (
    gpu_head_start,
    import_cupy_alone,
    import_nibabel_alone,
    importing,
    put_off_imports,
    start_gpu_driver,
)
from napari_medgpu.core import catalogue
from napari_medgpu.errors import MedGPUError

_NO_OWN_GPU = re.compile(r" (-h|--help|--workers|--scheduler|--device[ =](cpu|cuda:\d*[1-9]\d*))\b")
_STUDY = "Analyse a whole BIDS study, from the raw scans to the group's maps and a report."
_LISTS_OF_BIDS_APPS = ("--participant-label", "--participant_label", "--exclude")


def app_with(wanted: Collection[str]) -> typer.Typer:
    """An operator's command is only listed unless it is `wanted`, since making it imports the operator."""
    app = typer.Typer(
        help="Medical image analysis on a GPU or a CPU. Research software, not a medical device.",
        epilog="Start with `medgpu demo`. `medgpu COMMAND --help` lists a command's options.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )

    def add(function: Callable[..., None], **settings: Any) -> None:
        summary = (function.__doc__ or "").partition("\n")[0]  # or the list of commands cuts it short
        app.command(cls=Command, short_help=summary, context_settings=settings)(function)

    for function in (tools.demo, tools.sample, tools.doctor, compiling.compile, convert.convert):
        add(function)
    for name, (summary, _) in catalogue.commands().items():
        app.command(name, cls=Command, short_help=summary)(_from_operators(name) if name in wanted else lambda: None)
    add(figure.figure)
    add(batch.batch)
    app.command("study", cls=Command, short_help=_STUDY)(_study() if "study" in wanted else lambda: None)
    add(randomise.randomise, **randomise.CONTEXT)
    add(bedpostx.bedpostx)
    return app


def _from_operators(name: str) -> Callable[..., None]:
    import_nibabel_alone()
    from napari_medgpu.cli import operator_run
    from napari_medgpu.cli.operator_command import OperatorCommand

    command = OperatorCommand(name)
    if name == "realtime":
        from napari_medgpu.cli import realtime

        return command.function(partial(realtime.perform, command), [*command.entries, realtime.STDOUT])
    return command.function(partial(operator_run.perform, command), command.entries)


def _study() -> Callable[..., None]:
    from napari_medgpu.cli import study

    return study.command()


def _with_lists_spelt_out(words: Sequence[str]) -> list[str]:
    """BIDS Apps take several labels after one flag, as in --participant_label 01 02."""
    spelt: list[str] = []
    flag = ""
    for word in words:
        if word.startswith("-") or word in ("participant", "group"):
            flag = word.replace("_", "-") if word in _LISTS_OF_BIDS_APPS else ""
            spelt.append(flag or word.replace("--participant_label=", "--participant-label="))
        else:
            spelt += [flag, word] if flag and spelt[-1] != flag else [word]
    return spelt


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, with 2 and one line for a fault that the user can correct, or silently with 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a contrast's name may not fit a pipe's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():  # a scheduler's kill then removes unfinished files too
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    printed_warnings.clear()
    try:
        words = sys.argv[1:] if arguments is None else arguments
        with ExitStack() as beside:
            app = _app_of_this_process(words, beside) if arguments is None else app_with(_first_word(words))
            if _first_word(words) == ["study"]:
                arguments = _with_lists_spelt_out(words)
            app(arguments, prog_name="medgpu")
    except MedGPUError as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2)
    except BaseException as error:
        if not _is_interruption(error):
            raise
        sys.exit(130)


def is_operator(words: Sequence[str]) -> bool:
    return not catalogue.COMMANDS.keys().isdisjoint(_first_word(words))


def _wants_first_gpu(words: Sequence[str]) -> bool:
    return is_operator(words) and not _NO_OWN_GPU.search(" ".join(words)) and find_spec("cupy") is not None


def _app_of_this_process(words: Sequence[str], beside: ExitStack) -> typer.Typer:
    """The GPU is made ready `beside` the operator's imports and its work."""
    if wants_gpu := _wants_first_gpu(words):
        start_gpu_driver()
    with importing():
        if is_operator(words):
            import_nibabel_alone()
            put_off_imports()
        if wants_gpu:
            import_cupy_alone()
            beside.enter_context(gpu_head_start())
        app = app_with(_first_word(words))
    atexit.register(gc.freeze)  # or Python would search all that was imported for garbage before it ends
    return app


def _first_word(words: Sequence[str]) -> list[str]:
    return [word for word in words if word != "--"][:1]


def _is_interruption(error: BaseException | None) -> bool:
    """Ctrl-C may arrive as the cause of another error, when it lands in an import or in compiled code."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _is_interruption(error.__cause__ or error.__context__)
    )
