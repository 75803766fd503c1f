"""Medical image analysis on a GPU or a CPU, for napari, scripts and the command line.

The public names are those in `__all__`, here and in each package named there. They load on first use, so importing
this package imports neither Qt nor CuPy.
"""

from typing import TYPE_CHECKING

from napari_medgpu.lazy import on_first_use

if TYPE_CHECKING:
    from napari_medgpu import anatomy, cluster, denoise, dmri, filters, fmri, regions, register, render, tracts
    from napari_medgpu.core.result import Result
    from napari_medgpu.core.streamlines import Streamlines
    from napari_medgpu.core.transform import Transform
    from napari_medgpu.core.volume import Volume
    from napari_medgpu.errors import MedGPUError, MedGPUWarning
    from napari_medgpu.figures.drawing import figure
    from napari_medgpu.io import save
    from napari_medgpu.io.scripting import load
    from napari_medgpu.pipeline.study.operator import study
    from napari_medgpu.pipeline.workers import connect, jobqueue_options
    from napari_medgpu.plugin.layers.from_layers import from_layer
    from napari_medgpu.plugin.layers.to_layers import show
    from napari_medgpu.version import __version__ as __version__

__all__ = [
    "MedGPUError",
    "MedGPUWarning",
    "Result",
    "Streamlines",
    "Transform",
    "Volume",
    "anatomy",
    "cluster",
    "connect",
    "denoise",
    "dmri",
    "figure",
    "filters",
    "fmri",
    "from_layer",
    "jobqueue_options",
    "load",
    "regions",
    "register",
    "render",
    "save",
    "show",
    "study",
    "tracts",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    __version__="version",
    MedGPUError="errors",
    MedGPUWarning="errors",
    Result="core.result",
    Streamlines="core.streamlines",
    Transform="core.transform",
    Volume="core.volume",
    connect="pipeline.workers",
    figure="figures.drawing",
    from_layer="plugin.layers.from_layers",
    jobqueue_options="pipeline.workers",
    load="io.scripting",
    save="io.scripting",
    show="plugin.layers.to_layers",
    study="pipeline.study.operator",
)
