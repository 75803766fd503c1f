"""Finds where the brain lies: the affine map under which the atlas's classes best explain the image."""

import itertools
from collections.abc import Sequence

import numpy as np

from napari_medgpu.anatomy.extraction.atlas import CLASSES, SKULL_MM, Atlas
from napari_medgpu.anatomy.extraction.contrast import contrast_from, sums_of_squares
from napari_medgpu.anatomy.extraction.head import Head
from napari_medgpu.anatomy.extraction.probe import probe
from napari_medgpu.compute import Backend, Progress, spans
from napari_medgpu.core.rotations import from_angles

STEPS = 6

_USUAL_SCALE = 0.92  # the template is larger than most brains
_START_SCALES = (0.88, 0.72)
_STARTS = 24
_FINALISTS = 4
_BRAIN_IN_HEAD = 0.82
_SHIFT_MM = 12
_REACH_MM = 200  # from the image's centre
_CORE_MM = (55, 65, 45)  # the radii of an ellipsoid that most brains hold
_CORE_POINTS = 150
_TISSUE = 0.6  # of the flattened image
_LEAST_FILL = 0.85  # of the best
_MOST_PLACES = 128
_PITCHES = (-44, -22, 0, 22, 44)
_TURNS = (-24, 0, 24)
_SURE = 0.7  # a right pose scores 0.65 to 1.5, and a wrong one up to 0.65
_SECOND_PITCHES = (-55, -33, -11, 11, 33, 55)
_SECOND_TURNS = (-36, -12, 12, 36)
_DEEP_MM = 6.0
_BOTH = np.array([1.0, 2.0])  # the weights of all points, and of the deep ones
_DEEP_ALONE = np.array([0.0, 3.0])
_STRETCH_PENALTY = 0.15  # the share of explained variance that a unit of squared strain costs
_STRIDE = 1.6  # noise in the gradient makes Gauss-Newton's steps too short
_LEAST_SHARE = 0.05
_RADIUS_MM = 60.0
_MOST_STEP_MM = 6.0
_POSES_PER_CACHE = 1024
_VALUES_PER_BATCH = {False: 1 << 16, True: 1 << 22}  # by whether the device is a GPU


class _Sample:
    """Scattered points of the atlas."""

    def __init__(self, backend: Backend, atlas: Atlas, count: int) -> None:
        places = np.flatnonzero(atlas.depth_mm > -SKULL_MM)
        places = np.sort(np.random.default_rng(0).choice(places, count, replace=False))
        is_deep = atlas.depth_mm.ravel()[places] > _DEEP_MM
        places = np.r_[places[is_deep], places[~is_deep]]
        self.deep = int(is_deep.sum())
        shares = atlas.shares.reshape(CLASSES, -1).take(places, axis=1)
        points = atlas.points(places)
        self.count = count
        self.points = backend.upload(points)
        self.levers = backend.upload(np.vstack([points / _RADIUS_MM, np.ones(count)]), np.float32)
        self.shares = backend.upload(shares)
        # Sums are taken twice: over all points, and over those deep in the brain.
        regions = np.array([np.ones(count), np.arange(count) < self.deep], np.float32)
        by_class = regions[:, None] * shares
        self.regions = backend.upload(regions).T
        self.by_class = backend.upload(by_class.reshape(-1, count)).T
        self.by_pair = backend.upload((by_class[:, :, None] * shares).reshape(-1, count)).T
        self.sizes = np.array([count, self.deep])


def place(backend: Backend, atlas: Atlas, head: Head, counter: Progress) -> np.ndarray:
    """Return the matrix from the atlas's mm to the scanner's. `head` has been flattened."""
    coarse = head.reduced(backend, 4).smoothed(backend, 2.5)
    fine = head.smoothed(backend, 1.5)
    pitched = _rotations(_PITCHES, [0], [0])
    # Slices are often planned along the head's own axes.
    rotations = np.concatenate([_rotations(_PITCHES, _TURNS, _TURNS), _tilt(head) @ pitched])
    pose, score = _search(backend, atlas, coarse, fine, rotations, _STARTS, counter)
    if score >= _SURE:
        return pose
    rotations = _rotations(_SECOND_PITCHES, _SECOND_TURNS, _SECOND_TURNS)
    other, other_score = _search(backend, atlas, coarse, fine, rotations, 2 * _STARTS, counter)
    return pose if score >= other_score else other


def _search(
    backend: Backend, atlas: Atlas, coarse: Head, fine: Head, rotations: np.ndarray, count: int, counter: Progress
) -> tuple[np.ndarray, float]:
    """Score each rotation at each likely place, and refine the best. Returns the winner and its score."""
    places = _places(backend, coarse)
    sample = _Sample(backend, atlas, 1500)

    # The scalp's outline draws the atlas to itself, so half of the starts go by the deep points alone.
    starts = _poses(np.concatenate([scale * rotations for scale in _START_SCALES]), places)
    scores = _scores(backend, sample, coarse, starts)
    poses = np.concatenate([_best(starts, scores @ weights, count) for weights in (_BOTH, _DEEP_ALONE)])
    poses = _refined(backend, sample, coarse, poses, 10, np.repeat([_BOTH, _DEEP_ALONE], len(poses) // 2, axis=0))
    counter.advance()

    # A pose that has ended on the scalp is right but for its size.
    sample = _Sample(backend, atlas, 5000)
    scores = _scores(backend, sample, coarse, poses)
    leaders = _best(poses, scores @ _BOTH, _FINALISTS)
    shrunk = leaders[:2] @ np.diag([_BRAIN_IN_HEAD] * 3 + [1])
    poses = np.concatenate([leaders, shrunk, _best(poses, scores @ _DEEP_ALONE, _FINALISTS)])
    poses = _refined(backend, sample, coarse, poses, 16, _BOTH)
    counter.advance()

    sample = _Sample(backend, atlas, 20000)
    winner = _best(poses, _scores(backend, sample, fine, poses) @ _BOTH, 1)
    winner = _refined(backend, sample, fine, winner, 12, _BOTH)
    counter.advance()
    return winner[0], float(_scores(backend, sample, fine, winner)[0] @ _BOTH)


def _places(backend: Backend, head: Head) -> np.ndarray:
    """(n, 3): the points in mm about which a brain's core would hold the most tissue."""
    shape = np.array(head.values.shape[::-1])
    spacing_mm = head.spacing_mm[::-1]
    reaches = np.minimum(shape * spacing_mm / 2, _REACH_MM) // _SHIFT_MM
    offsets = np.array(list(itertools.product(*(np.arange(-reach, reach + 1) for reach in reaches))))
    places = ((shape - 1) / 2 + _SHIFT_MM * offsets / spacing_mm) @ head.affine[:3, :3].T + head.affine[:3, 3]
    cube = np.random.default_rng(0).uniform(-1, 1, (4 * _CORE_POINTS, 3))
    core = backend.upload((cube[np.linalg.norm(cube, axis=1) < 1][:_CORE_POINTS] * _CORE_MM).T, np.float32)
    matrices = np.linalg.inv(head.affine) @ _poses(np.eye(3)[None], places)
    fills = []
    for part in spans(len(places), _VALUES_PER_BATCH[backend.is_gpu] // _CORE_POINTS):
        read = probe(backend, head.values, matrices[part], core)
        fills.append(backend.download((read[:, 0] * backend.xp.minimum(read[:, 1], _TISSUE)).mean(axis=1)))
    fill = np.concatenate(fills)
    best = np.argsort(-fill, kind="stable")[:_MOST_PLACES]
    return np.asarray(places[best[fill[best] >= _LEAST_FILL * fill.max()]])


def _tilt(head: Head) -> np.ndarray:
    """The least rotation that takes the scanner's axes to the grid's."""
    left, _, right = np.linalg.svd(head.affine[:3, :3] / head.spacing_mm[::-1])
    axes = left @ right
    signs = np.array(list(itertools.product([1, -1], repeat=3)))[:, None]
    orders = np.concatenate([axes[:, order] * signs for order in itertools.permutations(range(3))])
    rotations = orders[np.linalg.det(orders) > 0]
    return np.asarray(rotations[np.trace(rotations, axis1=1, axis2=2).argmax()])


def _rotations(*degrees: Sequence[int]) -> np.ndarray:
    return from_angles(list(itertools.product(*degrees)))


def _poses(linear: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    poses = np.tile(np.eye(4), (len(shifts), len(linear), 1, 1))
    poses[..., :3, :3] = linear
    poses[..., :3, 3] = shifts[:, None]
    return poses.reshape(-1, 4, 4)


def _best(poses: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    return poses[np.argsort(-scores, kind="stable")[:count]]


def _scores(backend: Backend, sample: _Sample, head: Head, poses: np.ndarray) -> np.ndarray:
    """(poses, 2): the share of variance that the classes explain, at all points and at the deep ones.

    The outline of the whole head explains the first as well as the brain's does, but never the second.
    Each is lowered where the image holds only some of the points.
    """
    xp = backend.xp
    matrices = np.linalg.inv(head.affine) @ poses
    sums = backend.empty((len(poses), 2, CLASSES**2 + CLASSES + 1))

    def add(part: slice) -> None:
        read = probe(backend, head.values, matrices[part], sample.points)
        seen = xp.ascontiguousarray(read[:, 0])
        values = seen * read[:, 1]
        products = [seen @ sample.by_pair, values @ sample.by_class, (values * values) @ sample.regions]
        sums[part] = xp.concatenate([product.reshape(len(seen), 2, -1) for product in products], axis=2)

    backend.each(add, spans(len(poses), _VALUES_PER_BATCH[backend.is_gpu] // sample.count))
    totals = backend.download(sums)
    return np.concatenate([_explained(totals[part], sample) for part in spans(len(totals), _POSES_PER_CACHE)])


def _explained(totals: np.ndarray, sample: _Sample) -> np.ndarray:
    sums = np.ascontiguousarray(totals.T, np.float64)
    pairs = sums[: CLASSES**2].reshape(CLASSES, CLASSES, 2, -1)
    count = pairs.sum(axis=(0, 1))
    explained, total = sums_of_squares(pairs, sums[CLASSES**2 : -1], sums[-1])
    share = explained / (total + 1e-3 * count + 1e-6)  # what little varies in air explains nothing
    return np.asarray(share.T * np.sqrt(count.T / sample.sizes))


def _refined(
    backend: Backend, sample: _Sample, head: Head, poses: np.ndarray, iterations: int, weights: np.ndarray
) -> np.ndarray:
    """Raise the explained share of variance by Gauss-Newton steps in all twelve parameters."""
    xp = backend.xp
    to_index = np.linalg.inv(head.affine)
    columns = backend.empty((len(poses), CLASSES + 13, sample.count))
    for _ in range(iterations):
        read = probe(backend, head.values, to_index @ poses, sample.points, slopes=True)
        seen = read[:, :1]
        columns[:, :CLASSES] = sample.shares * seen
        columns[:, CLASSES] = read[:, 1] * read[:, 0]
        columns[:, CLASSES + 1 :] = ((read[:, 2:] * seen)[:, :, None] * sample.levers).reshape(len(poses), 12, -1)
        parts = columns[:, :, : sample.deep], columns[:, :, sample.deep :]
        deep, outer = backend.download(xp.stack([xp.matmul(part, part.transpose(0, 2, 1)) for part in parts]))
        products = np.stack([deep + outer, deep], axis=1).astype(np.float64)
        poses = poses @ _steps(poses, products, weights)
    return poses


def _steps(poses: np.ndarray, products: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Small affine maps of the atlas, from each region's products of the classes, the values and their derivatives."""
    classes = slice(CLASSES)
    moves = slice(CLASSES + 1, None)
    contrast = contrast_from(
        products[..., classes, classes], products[..., CLASSES, classes], products[..., CLASSES, CLASSES]
    )
    total = contrast.total.clip(0) + 1
    share = np.maximum(contrast.explained / total, _LEAST_SHARE)
    target = contrast.levels - ((1 - share) * contrast.mean)[..., None]
    slope = np.einsum("prmc,prc->prm", products[..., moves, classes], target)
    slope -= share[..., None] * products[..., moves, CLASSES]
    slope = np.einsum("prm,pr->pm", slope, weights / total)
    curvature = np.einsum("prmn,pr->pmn", products[..., moves, moves], weights * share / total)

    # Strain is penalised, so that a slab, which shows little of the brain's height, keeps a brain's proportions.
    stretch = poses[:, :3, :3].mT @ poses[:, :3, :3] / _USUAL_SCALE**2
    strain = (stretch - np.eye(3)).reshape(-1, 9, 1) / 2
    by_move = stretch[:, None] @ np.eye(12).reshape(12, 3, 4)[:, :, :3] / _RADIUS_MM
    by_move = (by_move + by_move.mT).reshape(-1, 12, 9) / 2
    slope = slope[..., None] - _STRETCH_PENALTY * by_move @ strain
    curvature += _STRETCH_PENALTY * by_move @ by_move.mT + 1e-7 * np.eye(12)
    move_mm = _STRIDE * np.linalg.solve(curvature, slope).reshape(-1, 3, 4)
    move_mm /= np.maximum(np.abs(move_mm).max(axis=(1, 2), keepdims=True) / _MOST_STEP_MM, 1)
    steps = np.tile(np.eye(4), (len(poses), 1, 1))
    steps[:, :3] += move_mm / [_RADIUS_MM, _RADIUS_MM, _RADIUS_MM, 1]
    return steps
