"""File > Open Sample. The demo passes in samples that it has made ahead."""

import atexit
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from napari_medgpu import samples
from napari_medgpu.core.volume import Volume
from napari_medgpu.io import load
from napari_medgpu.io.images import as_labels
from napari_medgpu.plugin.layers.layer_data import LayerData, layer_data
from napari_medgpu.plugin.layers.run_history import SUGGESTED_KEY
from napari_medgpu.samples.head import CENTRE_MM
from napari_medgpu.samples.study import CONTRAST, write_study
from napari_medgpu.samples.task import TaskRun

STUDY_KEY = "medgpu_study"
"""In a layer's metadata: the Study panel's inputs for the dataset that the layer is from."""

_DIM_ANATOMY = (60, 290)  # so that a statistic stands out
_REGION_CHANGE = 0.025


def heart(made: samples.Heart | None = None) -> list[LayerData]:
    """It is moved to where the brains are, so that one slice and one view suit all the demo's tiles."""
    scan = (made or samples.beating_heart()).noisy
    affine = scan.affine.copy()
    affine[:3, 3] += CENTRE_MM
    layer = layer_data(replace(scan, affine=affine))
    layer.settings["contrast_limits"] = (0, 1)
    return [layer]


def task(made: TaskRun | None = None) -> list[LayerData]:
    return _task_layers(made or samples.task_run())


def task_with_regions() -> list[LayerData]:
    """For neurofeedback: label 1 answers faces alone, and label 2 houses."""
    sample = samples.task_run()
    faces, houses = (sample.activity[name] > _REGION_CHANGE for name in ("faces", "houses"))
    labels = ((faces & ~houses) + 2 * (houses & ~faces)).astype("uint8")
    return [*_task_layers(sample), layer_data(as_labels(sample.bold.map_of(labels, "feedback regions")))]


def _task_layers(sample: TaskRun) -> list[LayerData]:
    anatomy = _hidden(replace(sample.anatomy, name="task anatomy"))
    run = layer_data(sample.bold)
    anatomy.settings["contrast_limits"] = _DIM_ANATOMY
    run.settings["metadata"][SUGGESTED_KEY] = {
        "events": "rest 12, faces 16, rest 12, houses 16",
        "contrast": "faces - houses",
        "mask": "auto",
        "n_permutations": 1000,
    }
    return [anatomy, run]


def group(made: samples.GroupStudy | None = None) -> list[LayerData]:
    study = made or samples.group_study()
    anatomy = layer_data(study.anatomy)
    anatomy.settings["contrast_limits"] = _DIM_ANATOMY
    return [anatomy, _hidden(as_labels(study.mask)), _hidden(study.maps)]


def study() -> list[LayerData]:
    """The first subject of a raw BIDS dataset, which lies in a temporary folder until napari is closed."""
    folder = Path(tempfile.mkdtemp(prefix="medgpu-sample-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    bids = write_study(folder / "study")
    anatomy, run = (load(next(bids.glob(f"sub-01/*/*_{suffix}.nii.gz"))) for suffix in ("T1w", "bold"))
    layers = [_hidden(anatomy), layer_data(run)]
    inputs = {"bids": str(bids), "contrast": CONTRAST, "inference": ("tfce",)}
    layers[-1].settings["metadata"][STUDY_KEY] = inputs
    return layers


def diffusion(made: samples.DiffusionScan | None = None) -> list[LayerData]:
    """The mask takes in the fluid, which would otherwise shine white through the holes of a fit's maps."""
    scan = made or samples.diffusion_scan()
    brain = scan.mask.with_data((scan.dwi.data[0] > 0).astype("uint8"))
    anatomy = _hidden(replace(scan.anatomy, name="dwi anatomy"))
    anatomy.settings["contrast_limits"] = _DIM_ANATOMY
    return [anatomy, _hidden(as_labels(brain)), layer_data(scan.dwi)]


def bundles() -> list[LayerData]:
    from napari_medgpu.samples.tracts import crossing_bundles  # the other samples need not wait for its imports

    scan = crossing_bundles()
    anatomy = _hidden(scan.anatomy)
    anatomy.settings["contrast_limits"] = _DIM_ANATOMY
    return [anatomy, _hidden(as_labels(scan.mask)), layer_data(scan.dwi)]


def brain(made: samples.Brain | None = None) -> list[LayerData]:
    sample = made or samples.brain()
    return [_hidden(as_labels(sample.mask)), layer_data(sample.t1)]


def _hidden(volume: Volume) -> LayerData:
    layer = layer_data(volume)
    layer.settings["visible"] = False
    return layer
