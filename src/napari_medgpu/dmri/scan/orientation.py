"""Whether a gradient table agrees with the anatomy, or has its axes flipped or exchanged.

A fibre goes on in the neighbours that it points at. In a sample of the most anisotropic voxels, each of 18 neighbours
gets an agreement: how anisotropic it is along the voxel's own axis. That is the same for every flip or exchange of the
table, but which neighbours the axis points at is not. Each candidate table is scored by the excess of agreement in that
direction. The sample does not depend on a mask, and is small enough to be worked on the host.
"""

import itertools
import math
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np

from napari_medgpu.compute import is_cupy, spans
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients, fsl_to_scanner, of_volumes, with_directions
from napari_medgpu.core.markers import Help, Label, Rare
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.scan.protocol import unchecked
from napari_medgpu.dmri.scan.survey import read_voxels, spread
from napari_medgpu.errors import MedGPUError

GradientCheck: TypeAlias = Annotated[
    Literal["refuse", "correct", "skip"],
    Rare,
    Label("A flipped table", {"refuse": "is refused", "correct": "is corrected", "skip": "is not looked for"}),
    Help(
        "What to do if the anatomy shows that the gradients' axes are flipped or exchanged: refuse the scan, correct "
        "the table, or skip the check."
    ),
]

_GLANCE = 170  # voxels, which acquit nearly every right table
_TRIAL = 1200  # voxels, for a table that the glance leaves in doubt
_LEAST_VOXELS = 100
_CANDIDATES = 16  # bright voxels for each that is used, which is the most anisotropic of them
_PLACES = 80  # of the grid for each voxel that is used, since most lie in air
_VOXELS_AT_ONCE = 2048  # whose values stay in the cache
_MOST_WEIGHTED = 32  # volumes
_MOST_REFERENCES = 2
_BEST_B = 1500  # s/mm^2; the volumes nearest to it in ratio show fibres best
_DARK = 0.2  # of the brightest voxels' unweighted signal
_LEAST_SIGNAL = 0.01  # of a voxel's unweighted signal, for its logarithm
_ALIKE = math.cos(math.radians(25))  # two tables that are turned by less cannot be told apart
_SUSPECT_T = 1.0  # Student's t by which another table must beat the given one for a trial
_CLEAR_T = 9.0  # the same for a refusal
_CLEAR_SHARE = 0.75  # of the best score, which the given table's must stay under
_FIBROUS = 0.2  # the least best score of a brain; real ones have 0.23 to 0.33
_UNIQUE_T = 2.5  # Student's t by which a table must beat all others to be the right one
_EDGE = math.log(1.5)  # a neighbour whose unweighted signal differs by more lies in another tissue
_MOST_EDGES = 3  # neighbours. At the head's edges, eddy currents and motion pass for fibres.
_LEAST_MISFIT = 0.05  # of a log signal
_NEIGHBOURS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if step.count(0) in (1, 2)])
_LEAST_SPREAD = 0.1  # the least share of the axes' scatter that any direction has


class Verdict(NamedTuple):
    gradients: Gradients
    """The table to use, in the frame in which it was given."""
    finding: str
    """A few words, for a result's summary."""
    warning: str = ""
    change: str = ""
    """What was done to the table, if anything."""


class _Candidate(NamedTuple):
    matrix: np.ndarray
    """Takes the vectors as given to those that they may have been, in the same frame."""
    remedy: str


def check_orientation(
    scan: Volume,
    gradients: Gradients,
    action: GradientCheck = "refuse",
    usable: np.ndarray | None = None,
) -> Verdict:
    """Check a table, in the frame in which the user gave it, and refuse or correct one that is clearly wrong.

    `usable` has the indices of the volumes that may be read.
    """
    if action == "skip":
        return Verdict(gradients, "not checked")
    if not (scan.placed and scan.header.has_orientation):
        return Verdict(gradients, "not checked: the scan has no orientation")
    too_little = Verdict(gradients, "not checked: too little white matter")
    frames = _frames_to_read(gradients, np.arange(len(gradients)) if usable is None else usable)
    if min(scan.grid_shape) < 3 or frames is None:
        return too_little
    candidates = _candidates(gradients.frame, scan.affine)
    sampler = _Sampler(scan, gradients, frames)
    for count in (_GLANCE, _TRIAL):
        axes, excesses = sampler.sample(count)
        if len(axes) < _LEAST_VOXELS:
            if count == _TRIAL:
                return too_little
            continue
        scores = _scores(axes, excesses, candidates, _to_voxels(gradients.frame, scan.affine))
        best = int(scores.mean(axis=1).argmax())
        is_unique = _is_unique(scores, candidates, best) and _is_spread(axes)
        if is_unique and _are_alike(candidates[0], candidates[best]):
            return Verdict(gradients, "agree with the anatomy")
        if _t(scores[best] - scores[0]) < _SUSPECT_T:
            return too_little
    means = scores.mean(axis=1)
    is_beaten = _t(scores[best] - scores[0]) > _CLEAR_T and means[0] < _CLEAR_SHARE * means[best]
    if not (is_beaten and means[best] > _FIBROUS and _is_spread(axes)):
        return too_little
    remedy = candidates[best].remedy
    if not is_unique:
        warning = (
            f"The gradients of {scan.name} may be flipped or exchanged. Its fibres join up better if you {remedy}, "
            "but other changes do as well. Check the table and the directions."
        )
        return Verdict(gradients, "in doubt", warning)
    if action == "refuse":
        raise MedGPUError(
            f"The gradients of {scan.name} do not match its anatomy. Its fibres join up clearly better "
            f"(t = {_t(scores[best] - scores[0]):.0f} in {len(axes):,} voxels) if you {remedy}. Give "
            "gradient_check='correct' (--gradient-check correct) to apply that, or 'skip' to use the table as it is."
        )
    corrected = with_directions(gradients, gradients.bvecs @ candidates[best].matrix.T)
    warning = f"The gradients of {scan.name} did not match its anatomy, and were corrected: {remedy}."
    return Verdict(corrected, "corrected", warning, remedy)


def _frames_to_read(gradients: Gradients, usable: np.ndarray) -> np.ndarray | None:
    """References, and then linearly encoded volumes, or None if those do not determine a tensor."""
    bvals = gradients.bvals[usable]
    is_reference = bvals <= HIGHEST_REFERENCE_B
    weighted = usable[~is_reference & (gradients.b_delta[usable] == 1) & (gradients.lengths[usable] > 0)]
    distances = np.abs(np.log(gradients.bvals[weighted] / _BEST_B))
    if len(weighted) > _MOST_WEIGHTED:
        weighted = weighted[distances <= np.sort(distances)[_MOST_WEIGHTED - 1] + 0.05]
        weighted = weighted[np.linspace(0, len(weighted) - 1, _MOST_WEIGHTED).astype(int)]
    references = usable[np.argsort(bvals, kind="stable")[: np.clip(is_reference.sum(), 1, _MOST_REFERENCES)]]
    frames = np.concatenate([references, weighted])
    is_determined = len(weighted) >= 6 and np.linalg.matrix_rank(_design(gradients, frames), rtol=1e-3) == 7
    return frames if is_determined else None


def _design(gradients: Gradients, frames: np.ndarray) -> np.ndarray:
    protocol = unchecked(of_volumes(gradients, frames))
    return np.column_stack([-protocol.b[:, None] / protocol.b.max() * protocol.quadratic_terms, np.ones(len(frames))])


class _Sampler:
    def __init__(self, scan: Volume, gradients: Gradients, frames: np.ndarray) -> None:
        self._scan = scan
        self._frames = frames.tolist()
        if not (isinstance(scan.data, np.ndarray) or is_cupy(scan.data)):  # a lazy array is read only once
            self._scan = scan.with_data(np.stack([np.asarray(scan.data[frame]) for frame in self._frames]))
            self._frames = list(range(len(frames)))
        self._design = _design(gradients, frames)
        self._inverse = np.linalg.pinv(self._design)

    @np.errstate(all="ignore")  # what is not finite is left out
    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` voxels' axes in the table's frame, and their excess of agreement as forms in i, j and k."""
        places, tensors = self._fibres(self._bright_places(count))
        axes = np.linalg.eigh(tensors)[1][:, :, 2]
        _, rows, columns = self._scan.grid_shape
        around = places[:, None] + _NEIGHBOURS @ [1, columns, rows * columns]
        solutions, _, unweighted = self._fits(around.ravel())
        steps = unweighted.reshape(around.shape) - self._fits(places)[2][:, None]
        is_within = np.count_nonzero(np.abs(steps) > _EDGE, axis=1) <= _MOST_EDGES
        neighbours = _deviators(solutions).reshape(*around.shape, 3, 3)
        along = np.einsum("vnij,vij->vn", neighbours, axes[:, :, None] * axes[:, None])
        sizes = np.maximum(_norms(neighbours), 0.7 * _norms(tensors)[:, None])  # a weak neighbour agrees little
        agreements = np.square(np.maximum(along / sizes, 0))
        units = _NEIGHBOURS / np.linalg.norm(_NEIGHBOURS, axis=1, keepdims=True)
        agreements -= agreements.mean(axis=1, keepdims=True)
        excesses = np.tensordot(agreements, units[:, :, None] * units[:, None], 1)
        return axes[is_within], excesses[is_within]

    def _fibres(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places that are most like one fibre, and their tensors. Noise and fluid pass for that less easily."""
        solutions, misfits, _ = self._fits(places)
        tensors = _deviators(solutions)
        traces = solutions[[0, 2, 5]].sum(axis=0)
        determinants = np.einsum("vi,vi->v", tensors[:, 0], np.cross(tensors[:, 1], tensors[:, 2]))
        linearity = np.cbrt(determinants)  # above 0 for a fibre, and below for a crossing
        merits = linearity / (misfits + _LEAST_MISFIT) / np.maximum(traces, np.median(traces) if len(places) else 0)
        chosen = np.sort(np.argsort(-merits, kind="stable")[: len(places) // _CANDIDATES])
        chosen = chosen[merits[chosen] > 0]
        return places[chosen], tensors[chosen]

    def _bright_places(self, count: int) -> np.ndarray:
        """Indices into a frame, of voxels in the object that have all their neighbours."""
        shape = self._scan.grid_shape
        inner = [length - 2 for length in shape]
        where = np.unravel_index(spread(math.prod(inner), _PLACES * count), inner)
        places = np.ravel_multi_index([index + 1 for index in where], shape)
        levels = np.nan_to_num(read_voxels(self._scan, self._frames[:1], places)[0], posinf=0)
        if not (levels > 0).any():
            return places[:0]
        places = places[levels > _DARK * np.quantile(levels[levels > 0], 0.9)]
        return places[spread(len(places), _CANDIDATES * count)]

    def _fits(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tensors' solutions, their rms misfits, and the first volume's logarithms. All are 0 without signal."""
        solutions = np.empty((len(self._inverse), len(places)))
        misfits, unweighted = np.empty((2, len(places)))
        for part in spans(len(places), _VOXELS_AT_ONCE):
            logs = read_voxels(self._scan, self._frames, places[part])
            np.log(np.maximum(logs, _LEAST_SIGNAL * logs[0], out=logs), out=logs)
            logs[:, ~np.isfinite(logs.sum(axis=0))] = 0
            unweighted[part] = logs[0]
            solutions[:, part] = self._inverse @ logs
            logs -= self._design @ solutions[:, part]
            misfits[part] = np.sqrt(np.einsum("mv,mv->v", logs, logs) / len(logs))
        return solutions, misfits, unweighted


def _deviators(solutions: np.ndarray) -> np.ndarray:
    """(voxels, 3, 3): the tensors less their isotropic parts."""
    elements = solutions[[0, 1, 3, 1, 2, 4, 3, 4, 5]]
    elements[::4] -= elements[::4].mean(axis=0)
    return np.asarray(elements.T.reshape(-1, 3, 3))


def _norms(tensors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...ij,...ij->...", tensors, tensors))


def _candidates(frame: str, affine: np.ndarray) -> list[_Candidate]:
    """The table as given, its 23 flips and exchanges and, for an oblique scan, the same numbers in another frame."""
    candidates = []
    for order in itertools.permutations(range(3)):
        for signs in ((1, 1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, -1)):
            parts = ", ".join("-" * (sign < 0) + "xyz"[axis] for sign, axis in zip(signs, order, strict=True))
            remedy = f"replace each vector (x, y, z) by ({parts})"
            candidates.append(_Candidate(np.diag(signs) @ np.eye(3)[list(order)], remedy))
    to_scanner = fsl_to_scanner(affine)
    if frame == "fsl":
        to_fsl = np.linalg.inv(to_scanner)
        others = [
            _Candidate(to_fsl, "take the vectors to be in the scanner's RAS axes"),
            _Candidate(to_fsl * (-1, -1, 1), "take the vectors to be in the scanner's LPS axes"),
        ]
    else:
        others = [_Candidate(to_scanner, "take the vectors to be in FSL's frame")]
    return candidates + [other for other in others if not any(_are_alike(other, each) for each in candidates)]


def _are_alike(one: _Candidate, other: _Candidate) -> bool:
    return bool((abs((one.matrix * other.matrix).sum()) - 1) / 2 > _ALIKE)


def _to_voxels(frame: str, affine: np.ndarray) -> np.ndarray:
    """Takes a vector of the table to steps along i, j and k."""
    return np.linalg.inv(affine[:3, :3]) @ (fsl_to_scanner(affine) if frame == "fsl" else np.eye(3))


def _scores(axes: np.ndarray, excesses: np.ndarray, candidates: list[_Candidate], to_voxels: np.ndarray) -> np.ndarray:
    """(candidates, voxels). Directions are taken in voxels and not in mm, as the neighbours' are."""
    steps = (to_voxels @ np.array([each.matrix for each in candidates]) @ axes.T).transpose(2, 1, 0)
    return (((excesses @ steps) * steps).sum(axis=1) / np.square(steps).sum(axis=1)).T


def _is_unique(scores: np.ndarray, candidates: list[_Candidate], best: int) -> bool:
    rivals = [index for index, each in enumerate(candidates) if not _are_alike(each, candidates[best])]
    return bool((_t(scores[best] - scores[rivals]) > _UNIQUE_T).all())


def _is_spread(axes: np.ndarray) -> bool:
    """Whether fibres run in all directions, as in a brain. A phantom's few may follow any pattern."""
    return bool(np.linalg.eigvalsh(axes.T @ axes / len(axes))[0] > _LEAST_SPREAD)


def _t(differences: np.ndarray) -> np.ndarray:
    """Student's t of the mean along the last axis."""
    return differences.mean(axis=-1) / (differences.std(axis=-1) + 1e-3) * math.sqrt(differences.shape[-1])
