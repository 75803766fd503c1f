"""What a sample of the residuals shows to be at odds with the test."""

import itertools
from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.fmri.subject.space import Space

_SAMPLED_VOXELS, _FEWEST_VOXELS = 256, 20
_WILD = 10  # times the variance of a usual volume
_MOST_LISTED = 10
_SHARED = 0.8  # the correlation between two runs
_FILTERED = 0.01  # the power in the highest fifth of the frequencies, as a share of that in a usual lower one


def doubts_about_runs(backend: Backend, residuals: Array, names: Sequence[str], space: Space) -> list[str]:
    step = (residuals.shape[1] // _SAMPLED_VOXELS) | 1  # odd, so as not to follow the grid's rows
    sample, doubts = backend.download(residuals[:, ::step]).astype(np.float64), []
    if sample.shape[1] < _FEWEST_VOXELS:
        return []
    named = list(zip(names, space.runs, strict=True))
    for name, run in named:
        if wild := _wild_volumes(sample, space.basis, run):
            listed = ", ".join(map(str, sorted(wild[:_MOST_LISTED]))) + " and more" * (len(wild) > _MOST_LISTED)
            doubts.append(
                f"Some volumes of {name} are far from the rest ({listed}; counted from 0), as dummy scans and jolts "
                "are. They hide activity: give each a confound that is 1 there and 0 elsewhere."
            )
        if _lacks_high_frequencies(sample[run]):
            doubts.append(
                f"{name} seems to be low-pass filtered, which makes the p values too small. Use it unfiltered."
            )
    for (first, early), (second, late) in itertools.combinations(named, 2):
        one, other = sample[early], sample[late]
        if one.shape == other.shape and np.vdot(one, other) > _SHARED * np.linalg.norm(one) * np.linalg.norm(other):
            doubts.append(
                f"The runs {first} and {second} have much the same noise, so the p values are too small. "
                "Give each scan once, and combine echoes first."
            )
    return doubts


def _wild_volumes(residuals: np.ndarray, basis: np.ndarray, run: slice) -> list[int]:
    """The worst first. Each is fitted before the next is sought, since it drags the fit away from its neighbours."""
    wild: list[int] = []
    while len(wild) <= _MOST_LISTED:
        squares = (residuals[run] ** 2).sum(axis=1)
        frame = run.start + int(squares.argmax())
        spike = np.eye(1, len(basis), frame)[0] - basis @ basis[frame]
        if squares.max() <= _WILD * np.median(squares) or spike[frame] < 1e-6:
            break
        wild.append(frame - run.start)
        spike /= np.linalg.norm(spike)
        basis, residuals = np.column_stack([basis, spike]), residuals - np.outer(spike, spike @ residuals)
    return wild


def _lacks_high_frequencies(residuals: np.ndarray) -> bool:
    power = (np.abs(np.fft.rfft(residuals * np.hanning(len(residuals))[:, None], axis=0)) ** 2).sum(axis=1)
    fifth = len(power) // 5
    return bool(power[-fifth:].mean() < _FILTERED * np.median(power[: 2 * fifth]))
