"""The CPU's counterpart of kd_tree.cu, with its loops over a group's points vectorised."""

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import compiled

_GROUP = 64


@compiled
def _gap_to_middle(box: np.ndarray, x: np.ndarray) -> float32:
    total = float32(0)
    for f in range(len(x)):
        total += max(box[f] - x[f, _GROUP // 2], box[len(x) + f] + x[f, _GROUP // 2], float32(0)) ** 2
    return total


@compiled
def descend(
    start: int,
    stop: int,
    points: np.ndarray,
    order: np.ndarray,
    boxes: np.ndarray,
    leaves: np.ndarray,
    members: np.ndarray,
    slack: float,
    last: np.ndarray,
    choices: np.ndarray,
) -> None:
    first_leaf, features, per_leaf = leaves.shape
    zero = float32(0)
    x = np.empty((features, _GROUP), float32)
    choice = np.zeros(_GROUP, np.int32)
    length = np.empty(_GROUP, float32)
    distance = np.empty(_GROUP, float32)
    reach = np.empty(_GROUP, float32)
    best = np.empty(_GROUP, float32)
    second = np.empty(_GROUP, float32)
    for first in range(start, stop, _GROUP):
        for i in range(_GROUP):
            length[i] = 0
            best[i] = np.inf
            second[i] = np.inf
            reach[i] = np.inf
            for f in range(features):
                x[f, i] = points[f, min(first + i, stop - 1)]
                length[i] += abs(x[f, i])

        node = 1
        waiting = 0
        while True:
            distance[:] = 0
            for f in range(features):
                least = boxes[node, f]
                negated_most = boxes[node, features + f]
                for i in range(_GROUP):
                    below = least - x[f, i]
                    above = negated_most + x[f, i]
                    gap = below if below > above else above
                    gap = gap if gap > zero else zero
                    distance[i] += gap * gap
            is_near = False
            for i in range(_GROUP):
                is_near |= distance[i] <= reach[i]
            if is_near and node < first_leaf:
                node = 2 * node + (_gap_to_middle(boxes[2 * node + 1], x) < _gap_to_middle(boxes[2 * node], x))
                waiting = 2 * waiting + 1
                continue
            for c in range(per_leaf if is_near else 0):
                distance[:] = 0
                for f in range(features):
                    value = leaves[node - first_leaf, f, c]
                    for i in range(_GROUP):
                        distance[i] += (x[f, i] - value) * (x[f, i] - value)
                place = np.int32((node - first_leaf) * per_leaf + c)
                for i in range(_GROUP):
                    score = distance[i]
                    so_far = best[i]
                    runner_up = second[i]
                    loser = so_far if score < so_far else score
                    choice[i] ^= (choice[i] ^ place) & -np.int32(score < so_far)  # a select would be a masked store
                    best[i] = score if score < so_far else so_far
                    second[i] = loser if loser < runner_up else runner_up
            for i in range(_GROUP if is_near else 0):
                radius = np.sqrt(best[i]) * float32(1 + slack) + length[i] * float32(slack)
                reach[i] = radius * radius + float32(1e-30)
            if not waiting:
                break
            while waiting % 2 == 0:
                node = node // 2
                waiting = waiting // 2
            node = node ^ 1
            waiting = waiting ^ 1

        for i in range(min(_GROUP, stop - first)):
            chosen = members[choice[i]] if second[i] > reach[i] else -1
            if chosen != last[first + i]:
                last[first + i] = choices[order[first + i]] = chosen
