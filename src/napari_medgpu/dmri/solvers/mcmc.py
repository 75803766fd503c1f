"""Samples from the posterior of any generated model, by random-walk Metropolis.

A sweep makes one move for each free parameter, axis and, for Rician noise, its level. An axis is turned about a random
perpendicular, which is symmetric on the sphere, so its uniform prior needs no term and no direction is a pole. Each
move's width adapts during the burn-in only, so that what is recorded is a true Markov chain.

Ranked compartments also trade: the first member of one rises by what that of another falls. Two sticks that share a
fibre are otherwise stuck with their shares, since neither can change alone. Moves are numbered: parameters, axes, the
noise level, and then each ordered pair of parameters.

The noise level has Jeffreys' prior. For Gaussian noise it is integrated out, which leaves (M/2) log(sum of squares).
The draws of a move are a function of the seed, the voxel's place in the grid, the sweep and the move.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array
from napari_medgpu.dmri.models.priors import Prior
from napari_medgpu.dmri.solvers.batches import Batch
from napari_medgpu.dmri.solvers.problem import Problem, cpu_kernels, cuda_source, lanes_within
from napari_medgpu.errors import MedGPUError

BLOCK = 64
MEASUREMENTS_PER_LANE = 64
"""The fastest, as measured in docs/benchmarks.md."""
MOST_MEASUREMENTS = 4096
"""A block's signals must fit in 48 kB of shared memory."""

_FIRST_WIDTH = 0.02
_LEAST_POSITIVE = 1e-30  # for a prior that holds a logarithm
_LEAST_START = 1e-3  # there, since at 0 such a prior is 0 or infinite


class Tuning(NamedTuple):
    acceptance: float = 0.44
    """The share of moves that the widths aim at: the best for one dimension."""
    settling: float = 4.0
    """A move changes the log of its width by (accepted - acceptance) / sqrt(1 + sweep / settling)."""
    widest: float = 4.0
    least_cost: float = 1e-14
    """Per measurement: float32's rounding, which keeps the posterior of noise-free data proper."""


TUNING = Tuning()


@dataclass(frozen=True)
class Chain:
    """How long to sample, in sweeps."""

    burn_in: int
    length: int
    thin: int
    seed: int

    @classmethod
    def checked(cls, burn_in: int, length: int, thin: int, seed: int) -> "Chain":
        if length < 2 * thin:
            raise MedGPUError(f"A length of {length} thinned by {thin} leaves under two samples. Lengthen the chain.")
        return cls(burn_in, length, thin, seed)

    @property
    def samples(self) -> int:
        return self.length // self.thin

    @property
    def sweeps(self) -> int:
        return self.burn_in + self.samples * self.thin


def lanes_for(measurements: int) -> int:
    return lanes_within(measurements, MEASUREMENTS_PER_LANE)


class Sampler:
    def __init__(self, problem: Problem, chain: Chain, priors: list[Prior], is_rician: bool) -> None:
        backend = problem.backend
        layout = problem.layout
        self._problem = problem
        self._backend = backend
        self._chain = chain
        self._is_rician = is_rician
        names = [*layout.names, *layout.axis_names]
        moves = [move for move, name in enumerate(names) if name not in problem.fixed] + (
            [len(names)] if is_rician else []
        )
        leaders = [names.index(group[0]) for group in layout.ranked if group[0] not in problem.fixed]
        moves += [len(names) + 1 + up * len(priors) + down for up, down in itertools.combinations(leaders, 2)]
        self._moves = backend.upload(np.array(moves, np.int32))
        rules = np.column_stack([*problem.bounds, np.array(priors)])
        self._positive = [move for move in moves if move < len(priors) and priors[move].logarithmic]
        rules[self._positive, 0] = np.maximum(rules[self._positive, 0], _LEAST_POSITIVE)
        self._rules = backend.upload(rules, np.float32)
        if backend.is_gpu:
            self._lanes = lanes_for(problem.measurements)
            source = cuda_source(problem.code, "mcmc")
            self._gpu = backend.load(source, LANES=self._lanes, BLOCK=BLOCK, RICIAN=is_rician)
        else:
            self._cpu = cpu_kernels(problem.code, "mcmc", RICIAN=is_rician)

    def __call__(self, batch: Batch, scales: Array, places: Array, start: Array, cost: Array) -> Array:
        """(samples, rows, voxels): a state's rows, and then the noise's standard deviation in units of the scale.

        That last is infinite in a sample from before the chain found a state that is allowed.
        """
        xp = self._backend.xp
        chain = self._chain
        rows = len(start)
        # A state, the noise level, the misfit, and the widths. With an infinite misfit, the first allowed move is made.
        state = xp.full((rows + 2 + len(self._moves), batch.voxels), _FIRST_WIDTH, np.float32)
        state[:rows] = start
        state[rows + 1] = np.inf
        state[rows] = xp.clip(xp.sqrt(cost / np.float32(batch.measurements)), 1e-5, 1)
        for row in self._positive:
            state[row] = xp.maximum(state[row], min(_LEAST_START, float(self._problem.bounds[1, row])))
        samples = xp.zeros((chain.samples, rows + 1, batch.voxels), np.float32)
        inputs = (batch.signals, scales, places, self._problem.table, self._rules, self._moves)
        if self._backend.is_gpu:
            self._launch(batch, inputs, state, samples)
        else:
            self._cpu.walk(*inputs, tuple(TUNING), chain.seed, chain.sweeps, chain.burn_in, chain.thin, state, samples)
        if not self._is_rician:  # the mean of sigma, given a sum of squares, to order 1 / M^2
            samples[:, rows] = xp.sqrt(samples[:, rows] / np.float32(batch.measurements - 1.5))
        return samples

    def _launch(self, batch: Batch, inputs: tuple[Array, ...], state: Array, samples: Array) -> None:
        chain = self._chain
        moves = len(self._moves)
        tuning = np.array([tuple(TUNING)], [(name, np.float32) for name in Tuning._fields])
        # Few voxels take as long as those that fill a card.
        sweeps = max(1, self._problem.repeats_per_launch(max(batch.voxels, 8192)) // moves)
        for part in compute.spans(chain.sweeps, sweeps):
            self._gpu.launch(
                "walk", compute.blocks(batch.voxels * self._lanes, BLOCK), BLOCK,
                *inputs, moves, tuning, chain.seed, part.start, part.stop, chain.burn_in, chain.thin,
                batch.measurements, batch.voxels, state, samples,
                shared=4 * BLOCK * (moves + compute.blocks(batch.measurements, self._lanes)),
            )  # fmt: skip
            batch.report(part.stop / chain.sweeps)
