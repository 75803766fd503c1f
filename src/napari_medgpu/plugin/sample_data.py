"""File > Open Sample."""

from napari_medgpu import samples
from napari_medgpu.io.files import as_labels
from napari_medgpu.plugin.to_layers import LayerData, layer_data
from napari_medgpu.volume import Volume


def heart() -> list[LayerData]:
    layer = layer_data(samples.beating_heart().noisy)
    layer.settings["contrast_limits"] = (0, 1)
    return [layer]


def group() -> list[LayerData]:
    study = samples.group_study()
    anatomy = layer_data(study.anatomy)
    anatomy.settings["contrast_limits"] = (0, 1200)  # dim enough for the statistic to stand out
    return [anatomy, _hidden(as_labels(study.mask)), _hidden(study.maps)]


def diffusion() -> list[LayerData]:
    scan = samples.diffusion_scan()
    return [_hidden(as_labels(scan.mask)), layer_data(scan.dwi)]


def brain() -> list[LayerData]:
    sample = samples.brain()
    return [_hidden(as_labels(sample.mask)), layer_data(sample.t1)]


def _hidden(volume: Volume) -> LayerData:
    layer = layer_data(volume)
    layer.settings["visible"] = False
    return layer
