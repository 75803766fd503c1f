"""What a run's layer remembers, so that the next panel need not be told it."""

from collections.abc import Mapping
from typing import Any

from napari.layers import Layer

from napari_medgpu.core.known import Known
from napari_medgpu.core.result import Result
from napari_medgpu.io.metadata.sidecars import events_of
from napari_medgpu.plugin.layers.placement import METADATA_KEY, has_gradients, origin_of

MOTION_KEY = "motion"
"""The table of its motion correction, or None."""
SUGGESTED_KEY = "medgpu suggested"
"""A sample's own settings for the subject test."""


def after_preprocessing(result: Result, source: Layer | None) -> dict[str, Any]:
    """Metadata for the processed run. A later step keeps the motion table of an earlier one."""
    before = {} if source is None else source.metadata
    return {
        MOTION_KEY: result.tables.get("motion", before.get(MOTION_KEY)),
        SUGGESTED_KEY: before.get(SUGGESTED_KEY, {}),
    }


def known_of(layer: Layer) -> Known:
    return layer.metadata[METADATA_KEY].scan.known if METADATA_KEY in layer.metadata else Known()


def steps_of(layer: Layer) -> tuple[str, ...]:
    """What has been done to the run, such as "motion-corrected"."""
    return tuple(step.action for step in known_of(layer).history)


def motion_of(layer: Layer) -> Any:
    return layer.metadata.get(MOTION_KEY) if "motion-corrected" in steps_of(layer) else None


def likeness_to_a_run(layer: Layer) -> int:
    is_timed = METADATA_KEY in layer.metadata and layer.metadata[METADATA_KEY].scan.tr is not None
    return (layer.ndim == 4 and not has_gradients(layer)) * (1 + is_timed + bool(layer.metadata.get(SUGGESTED_KEY)))


def suggested_for(layers: list[Layer]) -> Mapping[str, Any]:
    """A sample's settings, or the events that BIDS puts beside each run."""
    if len(layers) == 1 and (own := layers[0].metadata.get(SUGGESTED_KEY)):
        return own
    return events_beside([origin_of(layer) for layer in layers])


def events_beside(runs: list[Any]) -> Mapping[str, Any]:
    found = [path and events_of(path) for path in runs]
    return {"events": [str(path) for path in found]} if found and all(found) else {}
