"""A subject's checks as layers, all in the template's space."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from napari.components import ViewerModel
from napari.layers import Layer

from napari_medgpu.core.volume import Volume
from napari_medgpu.io import load
from napari_medgpu.pipeline.study.stages.anatomy import Anatomy
from napari_medgpu.pipeline.study.stages.diffusion import DiffusionFit
from napari_medgpu.pipeline.study.stages.model import Model
from napari_medgpu.pipeline.study.stages.runs import Check, Preprocessing, mask_of, mean_of, tsnr_of
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.plugin.layers.to_layers import show

_OVERLAY_OPACITY = 0.5


class Picture(NamedTuple):
    volume: Volume
    is_visible: bool
    is_overlay: bool = False


def read_checks(stages: Sequence[Stage], done: Collection[str]) -> list[Picture]:
    """From the bottom up. The first scan is in view over the T1, and the rest wait hidden."""

    def read(path: Path, name: str) -> Volume:
        return replace(load(path), name=name, filtered=None)

    def pictures() -> Iterator[Picture]:
        is_first = True
        for stage in (stage for stage in stages if stage.key in done):
            if isinstance(stage, Anatomy):
                yield Picture(read(stage.path(f"{stage.in_template}.nii.gz"), f"{stage.title} T1"), True)
            elif isinstance(stage, Preprocessing | Check):
                yield Picture(read(mean_of(stage), f"{stage.title} mean"), is_first, bool(stage.needs))
                yield Picture(read(tsnr_of(stage), f"{stage.title} tSNR"), False)
                yield Picture(read(mask_of(stage), f"{stage.title} mask"), False)
                is_first = False
            elif isinstance(stage, Model | DiffusionFit):
                for name, files in stage.record()["maps"].items():
                    if file := files.get("z") or files.get("effect"):
                        title = f"{stage.title} {'z of ' * ('z' in files)}{name}"
                        yield Picture(
                            read(stage.output / stage.name.folder / Path(file).name, title), is_first, is_first
                        )
                        is_first = False

    return list(pictures())


def show_checks(pictures: Sequence[Picture], viewer: ViewerModel) -> list[Layer]:
    layers = []
    for picture in pictures:
        for layer in show(picture.volume, viewer):
            layer.visible = picture.is_visible
            if picture.is_overlay:
                layer.opacity = _OVERLAY_OPACITY
            layers.append(layer)
    return layers
