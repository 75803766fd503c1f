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
from napari_medgpu.plugin.layers.roles import put
from napari_medgpu.plugin.layers.to_layers import layer_beneath, show
from napari_medgpu.plugin.panels.register.pictures import edges, picture_layer


class Picture(NamedTuple):
    volume: Volume
    is_visible: bool
    is_outline: bool = False


def read_checks(stages: Sequence[Stage], done: Collection[str]) -> list[Picture]:
    """From the bottom up. The first scan is in view under the T1's edges, and the rest wait hidden."""

    def read(path: Path, name: str) -> Volume:
        return replace(load(path), name=name, filtered=None)

    def pictures() -> Iterator[Picture]:
        is_first = True
        outline = None
        for stage in (stage for stage in stages if stage.key in done):
            if isinstance(stage, Anatomy):
                t1 = read(stage.path(f"{stage.in_template}.nii.gz"), f"{stage.title} T1")
                if outline is None:
                    outline = replace(edges(t1), name=f"{t1.name} edges")
                yield Picture(t1, True)
            elif isinstance(stage, Preprocessing | Check):
                yield Picture(read(mean_of(stage), f"{stage.title} mean"), is_first)
                yield Picture(read(tsnr_of(stage), f"{stage.title} tSNR"), False)
                yield Picture(read(mask_of(stage), f"{stage.title} mask"), False)
                is_first = False
            elif isinstance(stage, Model | DiffusionFit):
                for name, files in stage.record()["maps"].items():
                    if file := files.get("z") or files.get("effect"):
                        title = f"{stage.title} {'z of ' * ('z' in files)}{name}"
                        yield Picture(read(stage.output / stage.name.folder / Path(file).name, title), is_first)
                        is_first = False
        if outline is not None:
            yield Picture(outline, True, is_outline=True)

    return list(pictures())


def show_checks(pictures: Sequence[Picture], viewer: ViewerModel) -> list[Layer]:
    """They go on top, so that the group's map is not taken for the subject's."""
    layers = []
    for picture in pictures:
        for layer in _show_edges(picture.volume, viewer) if picture.is_outline else show(picture.volume, viewer):
            layer.visible = picture.is_visible
            viewer.layers.move(viewer.layers.index(layer), len(viewer.layers))
            layers.append(layer)
    return layers


def _show_edges(outline: Volume, viewer: ViewerModel) -> list[Layer]:
    placement, _ = layer_beneath(outline, outline.name, viewer)
    return put(viewer, ("study", "edges"), {"edges": picture_layer(outline, placement, is_edges=True)})
