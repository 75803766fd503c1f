"""Keeping results in the right place over an anatomy with another tilt.

It is the anatomy that is resampled, into the view of the result. So the result keeps the voxels that were computed, and
whatever is clicked, marked, painted or saved on it needs no translating.
"""

import weakref
from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from napari.utils.notifications import show_info, show_warning

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.anatomy import is_anatomy
from napari_medgpu.plugin.layers.from_layers import place_of, unwrapped
from napari_medgpu.plugin.layers.layer_data import LayerData
from napari_medgpu.plugin.layers.matching import add_copy, apart_mm, copies_of, original_of, resampler, view_for
from napari_medgpu.plugin.layers.placement import BESIDE_KEY, KIND_KEY, Placement

_watched: weakref.WeakKeyDictionary[ViewerModel, set[frozenset[Any]]] = weakref.WeakKeyDictionary()
"""With the pairs of layers that the user has been warned of."""
_at_work: weakref.WeakSet[ViewerModel] = weakref.WeakSet()


def watch(viewer: ViewerModel | None) -> None:
    """From now on, line up whenever a result comes into sight or an anatomy is opened."""
    if (viewer := unwrapped(viewer)) is not None and viewer not in _watched:
        _watched[viewer] = set()
        for events in (viewer.layers.events, viewer.canvas.grid.events.enabled):
            events.connect(partial(_changed, weakref.ref(viewer)), position="last")


def line_up(viewer: ViewerModel, result: Layer | None) -> None:
    """If the anatomy in sight would lie wrongly under `result`, show a copy that lies rightly in its stead.

    Other anatomies that it covers are hidden if they lie wrongly. Any other layer that does gets a warning.
    """
    watch(viewer)
    if result is None or not result.visible or viewer.canvas.grid.enabled or (place := place_of(result)) is None:
        return
    is_covered = False
    others = []
    for layer in list(reversed(viewer.layers)):
        if not layer.visible or layer is result or _on(layer, place):
            continue
        original = original_of(layer, viewer)
        covers = is_anatomy(original, place) and place_of(original) is not None
        if not (covers or is_anatomy(layer, place)):
            others += [] if is_covered else [layer]
        elif is_covered and _misplaced(layer, place):
            layer.visible = False
        elif _misplaced(layer, place):
            beneath = stand_in(original, place, viewer)
            lowest = min(viewer.layers.index(other) for other in viewer.layers if other is result or _on(other, place))
            if beneath is not None and viewer.layers.index(beneath) > lowest:
                viewer.layers.move(viewer.layers.index(beneath), lowest)
        is_covered |= covers
    for layer in others:
        _warn(layer, result, viewer)


def stand_in(anatomy: Layer, place: Placement, viewer: ViewerModel) -> Layer | None:
    """The anatomy, or a copy of it, whichever lines up with `place`. Results that do not are hidden."""
    own = place_of(anatomy)
    forms = [anatomy, *copies_of(anatomy, viewer)]
    if own is None or not place.is_anatomical:
        return anatomy
    chosen = next((layer for layer in forms if not _misplaced(layer, place)), None)
    if chosen is not None and not any(layer.visible for layer in forms if layer is not chosen):
        return chosen
    selected = list(viewer.layers.selection)
    _at_work.add(viewer)
    try:
        if chosen is None:
            new = resampler(anatomy, view_for(own, place))(None)
            new.settings["metadata"]["description"] = f"{anatomy.name}, as seen along the axes of {place.scan.name}"
            new.settings["name"] = f"{anatomy.name} (lined up)"
            chosen = add_copy(new, anatomy, viewer)
            show_info(f"{anatomy.name} and the result are tilted differently, so {chosen.name} is shown in its stead.")
        for layer in viewer.layers:
            is_ours = KIND_KEY in layer.metadata or BESIDE_KEY in layer.metadata
            if layer in forms or layer is chosen:
                layer.visible = layer is chosen
            elif layer.visible and is_ours and _misplaced(layer, place):
                layer.visible = False
    except MedGPUError as error:
        anatomy.visible = False
        show_warning(f"{anatomy.name} is hidden, since it could not be lined up with the result. {error}")
    finally:
        _at_work.discard(viewer)
        viewer.layers.selection = selected
    return chosen


def add_match(new: LayerData, layer: Layer, target: Layer, viewer: ViewerModel) -> Layer:
    """Show the copy of `layer` that the user has asked for. The target's view then rules, rather than a result's."""
    _at_work.add(viewer)
    try:
        copy = add_copy(new, layer, viewer)
    finally:
        _at_work.discard(viewer)
    if (place := place_of(target)) is not None:
        stand_in(original_of(target, viewer), place, viewer)
    is_opaque = isinstance(target, Image) and KIND_KEY not in target.metadata
    if is_opaque and viewer.layers.index(copy) < viewer.layers.index(target):
        viewer.layers.move(viewer.layers.index(copy), viewer.layers.index(target) + 1)
    if KIND_KEY in copy.metadata:
        line_up(viewer, copy)
    viewer.layers.selection.active = copy
    return copy


def _misplaced(layer: Layer, place: Placement) -> bool:
    return (own := place_of(layer)) is not None and apart_mm(own, place) > 0


def _on(layer: Layer, place: Placement) -> bool:
    """Whether it is a result on this very grid."""
    own = place_of(layer) if KIND_KEY in layer.metadata else None
    return own is not None and own.geometry.coincides_with(place.geometry)


def _warn(layer: Layer, result: Layer, viewer: ViewerModel) -> None:
    pair = frozenset((layer.unique_id, result.unique_id))
    place = place_of(result)
    is_seen = layer.visible and isinstance(layer, Image | Labels) and not viewer.canvas.grid.enabled
    if is_seen and place is not None and pair not in _watched[viewer] and _misplaced(layer, place):
        _watched[viewer].add(pair)
        show_warning(f"{layer.name} does not line up with {result.name}. Use Resample to match, in the Viewer panel.")


def _changed(owner: "weakref.ref[ViewerModel]", event: Any) -> None:
    viewer = owner()
    if viewer is None or viewer in _at_work or event.type not in ("inserted", "visible", "enabled"):
        return
    result = next((other for other in reversed(viewer.layers) if other.visible and KIND_KEY in other.metadata), None)
    if event.type == "enabled":  # layers that were side by side now lie over each other
        line_up(viewer, result)
        return
    layer = event.value if event.type == "inserted" else event.sources[0]
    if not layer.visible or result is None:
        return
    if KIND_KEY in layer.metadata:
        line_up(viewer, layer)
    elif (place := place_of(result)) is not None:
        # Whoever shows an anatomy that has a copy wants to see the original.
        if is_anatomy(layer, place) and (event.type == "inserted" or not copies_of(layer, viewer)):
            line_up(viewer, result)
        _warn(layer, result, viewer)
