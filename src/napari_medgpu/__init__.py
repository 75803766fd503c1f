"""Medical image analysis on a GPU or a CPU, for napari, scripts and the command line.

The public names are those in `__all__`, here and in each package named there. They load on first use, so importing
this package imports neither Qt nor CuPy.
"""

from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from napari_medgpu import cluster, denoise, dmri, filters, fmri, render
    from napari_medgpu.batch.workers import connect, jobqueue_options
    from napari_medgpu.errors import MedGPUError, MedGPUWarning
    from napari_medgpu.io import save
    from napari_medgpu.io.scripting import load
    from napari_medgpu.plugin.from_layers import from_layer
    from napari_medgpu.plugin.to_layers import show
    from napari_medgpu.result import Result
    from napari_medgpu.volume import Volume

__all__ = [
    "MedGPUError",
    "MedGPUWarning",
    "Result",
    "Volume",
    "cluster",
    "connect",
    "denoise",
    "dmri",
    "filters",
    "fmri",
    "from_layer",
    "jobqueue_options",
    "load",
    "render",
    "save",
    "show",
]

try:
    __version__ = version("napari-medgpu")
except PackageNotFoundError:  # run from a source tree
    __version__ = "unknown"

_HOMES = {
    "MedGPUError": "errors",
    "MedGPUWarning": "errors",
    "Result": "result",
    "Volume": "volume",
    "connect": "batch.workers",
    "from_layer": "plugin.from_layers",
    "jobqueue_options": "batch.workers",
    "load": "io.scripting",
    "save": "io",
    "show": "plugin.to_layers",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
