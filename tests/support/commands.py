"""The command line with every command made."""

from napari_medgpu.cli import app_with
from napari_medgpu.core import catalogue

app = app_with([*catalogue.COMMANDS, "study"])
