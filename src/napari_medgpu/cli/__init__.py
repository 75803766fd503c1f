"""The `medgpu` command. Each command imports what it needs when it runs, so that help appears at once."""

import io
import signal
import sys
import threading
from collections.abc import Sequence

import typer

from napari_medgpu.cli import (
    batch,
    bedpostx,
    clustering,
    convert,
    denoising,
    diffusion,
    group,
    preprocessing,
    randomise,
    realtime,
    subject,
    tools,
)
from napari_medgpu.cli.help import Command
from napari_medgpu.cli.running import printed_warnings
from napari_medgpu.errors import MedGPUError

app = typer.Typer(
    help="Medical image analysis on a GPU or a CPU. Research software, not a medical device.",
    epilog="Start with `medgpu demo`. `medgpu COMMAND --help` lists a command's options.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _command in (
    tools.demo,
    tools.doctor,
    convert.convert,
    denoising.denoise,
    preprocessing.preprocess,
    subject.subject,
    realtime.realtime,
    group.group,
    diffusion.fit,
    clustering.cluster,
    batch.batch,
    randomise.randomise,
    bedpostx.bedpostx,
):
    app.command(
        cls=Command,
        short_help=(_command.__doc__ or "").partition("\n")[0],  # or the list of commands cuts it short
        context_settings=randomise.CONTEXT if _command is randomise.randomise else None,
    )(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, with 2 and one line for a fault that the user can mend, or silently with 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a contrast's name may not fit a pipe's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():  # a scheduler's kill then removes unfinished files too
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    printed_warnings.clear()
    try:
        app(arguments, prog_name="medgpu")
    except MedGPUError as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2)
    except BaseException as error:
        if not _is_interruption(error):
            raise
        sys.exit(130)


def _is_interruption(error: BaseException | None) -> bool:
    """Ctrl-C may arrive as the cause of another error, when it lands in an import or in compiled code."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _is_interruption(error.__cause__ or error.__context__)
    )
