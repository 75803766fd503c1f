"""The operators that work on one scan, and what a batch must know of each."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from napari_medgpu import compute
from napari_medgpu.errors import MedGPUError
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume

PREPROCESS, SUBJECT, FIT = "fmri.preprocess", "fmri.subject_test", "dmri.fit"
_NOT_SETTINGS = ("device", "progress", "client", "lazy")


@dataclass(frozen=True)
class Operator:
    suffix: str = ""
    """The BIDS suffix of the scans that it is for, if there is one."""
    image: str = ""
    """What its output is called, if that is a scan again and so can be the input of another step."""
    revision: int = 1
    """Raised whenever the same settings give other numbers, so that no batch mixes the two."""


OPERATORS = {
    "denoise.adaptive": Operator(image="denoised", revision=2),
    "filters.smooth": Operator(image="smoothed"),
    "filters.convolve": Operator(image="convolved"),
    "filters.resample": Operator(image="resampled", revision=2),
    PREPROCESS: Operator("bold", image="preproc", revision=2),
    SUBJECT: Operator("bold", revision=2),
    FIT: Operator("dwi", revision=2),
    "cluster.tissues": Operator("T1w", revision=2),
    "cluster.parcels": Operator("bold", revision=2),
    "cluster.directions": Operator("direction", revision=2),
    **{f"cluster.{name}": Operator(revision=2) for name in ("kmeans", "compress", "sweep", "predict")},
}
"""By their names after ``mg.``."""


def parameters_of(name: str) -> dict[str, inspect.Parameter]:
    """What settings can give: all but the scan, and the options that do not decide the numbers."""
    _, *others = inspect.signature(_function(name)).parameters.values()
    return {parameter.name: parameter for parameter in others if parameter.name not in _NOT_SETTINGS}


def call(name: str, scan: Volume, options: Mapping[str, Any], device: str) -> Result:
    """The operator's `Result`. A filter, which returns a bare image, is given one."""
    if name == "denoise.adaptive":
        from napari_medgpu.denoise.operator import adaptive_result

        return adaptive_result(scan, **options, device=device)
    record = Record(name)
    output = _function(name)(scan, **options, device=device)
    if isinstance(output, Result):
        return output
    if not isinstance(output, Volume):
        raise MedGPUError("A bank of kernels gives several images. Give a batch one kernel.")
    label = OPERATORS[name].image
    image = Map(output.with_data(output.data, name=label), "image", f"The {label} scan", primary=True)
    settings = {key: value.name if isinstance(value, Volume) else value for key, value in options.items()}
    used = compute.choose(device).backend.description
    return record.result(scan, [image], device=used, settings=settings, summary={})


def _function(name: str) -> Callable[..., Any]:
    package, function = name.split(".")
    return getattr(import_module(f"napari_medgpu.{package}"), function)
