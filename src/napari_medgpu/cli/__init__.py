"""The `medgpu` command. Each command imports what it needs when it runs, so that help appears at once."""

import sys
from collections.abc import Sequence

import typer

from napari_medgpu.cli import analyses, tools
from napari_medgpu.errors import MedGPUError

app = typer.Typer(
    help="Medical image analysis on a GPU or a CPU. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (tools.demo, tools.doctor, analyses.denoise, analyses.group, analyses.fit, analyses.cluster):
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, or with 2 and one line for a fault that the user can mend."""
    try:
        app(arguments, prog_name="medgpu")
    except MedGPUError as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2)
