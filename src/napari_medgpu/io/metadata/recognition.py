"""Telling label maps and statistics from scans. Most tools leave the header silent, so names and values count too."""

import math
import re

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.formats import intents
from napari_medgpu.io.images import holds_labels

ONE_MINUS_P = Meaning("statistic", "1 - p", threshold=0.94999)
"""What FSL's randomise writes. Its 0.95 is significant, however that was rounded."""

_LABEL_WORDS = re.compile(
    r"aal|aparc|aseg|atlas|brainmask|dseg|labelmap|labels?|masks?|parc|parcellation|parcels|ribbon|rois?|seg"
    r"|segmentation|wmparc"
)
_STATISTIC_NAME = re.compile(
    r"(?<![a-z])([zt][ _-]?(stat|map|score)s?|z?f[ _-]?stat|spm[tf]|stat[-_][ztf]|stat[-_]?map)(?![a-z])|^[zt]$"
)
_P_NAME = re.compile(r"(?<![a-z])(corrp|p|[a-z]*fwep|fdrp|uncp)(?![a-z])")
_P_VALUE_NAME = re.compile(
    r"(?<![a-z\d])(p$|p[ _-]?(val(ue)?s?|map|fwe|fdr|unc[a-z]*|parametric)|[a-z]*(fwep|fdrp|uncp))(?![a-z])"
)
_ONE_MINUS_P_NAME = re.compile(r"corrp|_p_[tf]stat|1minusp")  # as FSL's randomise writes them
_FEW_LABELS = 128  # a scan has more grey levels than this
_LEAST_IN_ATLAS = 8
_LEAST_LIKE_NEIGHBOUR = 0.7  # of the labelled voxels. In a scan, hardly any has its neighbour's value
_MOST_VOXELS = 1 << 28  # beyond which looking at them all would hold up the first slice
_SLICES = 7


def is_labels(volume: Volume) -> bool:
    """Whether the header says so, or else the values are whole and the name or their pattern is that of labels."""
    if volume.known.label_names and volume.known.kind is None:
        return True
    if volume.known.kind is not None:
        return volume.known.kind == "labels" or holds_labels(volume)
    if holds_labels(volume) or volume.header.intent_code or math.prod(volume.shape) > _MOST_VOXELS:
        return holds_labels(volume)
    named = any(map(_LABEL_WORDS.fullmatch, re.findall("[a-z]+", volume.name.lower())))
    slices = _some_slices(volume)
    if not _are_counts(slices):
        return False
    steps = np.concatenate([np.diff(slices, axis=1)[slices[:, 1:] > 0], np.diff(slices)[slices[..., 1:] > 0]])
    patchy = len(steps) > 0 and np.mean(steps == 0) >= _LEAST_LIKE_NEIGHBOUR
    # Without a name to go by, a smooth ramp and a phantom of a few tissues must stay images.
    jumps = 2 * np.count_nonzero(np.abs(steps) > 1) > np.count_nonzero(steps)
    if not (named or (patchy and jumps and not slices.all())) or not _are_counts(values := to_host(volume.data)):
        return False
    labels = np.unique(values[values != 0])
    if named:
        return bool(patchy or len(labels) < _FEW_LABELS)
    return len(labels) >= max(_LEAST_IN_ATLAS, int(labels[-1]) / 2)


def is_statistic(volume: Volume) -> bool:
    """Whether it is a map of z, t, F or the like, by its header or its name. A map of p values is not."""
    if code := volume.header.intent_code:
        return code in intents.STATISTICS and code != intents.P
    name = volume.name.lower()
    return volume.data.dtype.kind == "f" and bool(_STATISTIC_NAME.search(name)) and not _P_NAME.search(name)


def is_p(volume: Volume) -> bool:
    """Whether it holds p values, by what is known of it, its header, or its name and range. FSL's 1 - p does not."""
    if volume.known.kind is not None:
        return volume.known.kind == "p"
    if volume.header.intent_code:
        return volume.header.intent_code == intents.P
    name = volume.name.lower()
    return bool(_P_VALUE_NAME.search(name)) and not _ONE_MINUS_P_NAME.search(name) and _lies_in_unit_range(volume)


def is_one_minus_p(volume: Volume) -> bool:
    return bool(_ONE_MINUS_P_NAME.search(volume.name.lower())) and _lies_in_unit_range(volume)


def _lies_in_unit_range(volume: Volume) -> bool:
    if volume.data.dtype.kind != "f":
        return False
    values = _some_slices(volume)
    return not ((values < 0) | (values > 1)).any()


def _some_slices(volume: Volume) -> np.ndarray:
    frame = volume.data[volume.n_frames // 2] if volume.ndim == 4 else volume.data
    slices = frame[None] if volume.ndim == 2 else frame[:: max(1, len(frame) // _SLICES)]
    return to_host(slices).astype(np.float64)


def _are_counts(values: np.ndarray) -> bool:
    is_in_range = values.min() >= 0 and values.max() < 2**31
    return bool(is_in_range and (values.dtype.kind != "f" or (values == np.rint(values)).all()))
