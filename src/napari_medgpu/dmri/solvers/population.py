"""Samples from a posterior that has ridges or several modes, by a tempered population (sequential Monte Carlo).

A model of shell means has nearly as many unknowns as data, and one chain would stay near its start. So a population
is drawn uniformly within the bounds, and the likelihood and the priors are raised to their full power in stages. Each
stage goes as far as leaves most of the population's weight, and resamples it. Then the two halves take turns: each
member moves by a random share of the difference of two in the other half (ter Braak 2006), which follows a ridge
without any tuning. Modes keep their true weights.

The noise level is known, and s0, in which the signal is linear, is integrated out and drawn last. The draws are a
function of the seed, the voxel's place in the grid, the stage and the move.
"""

import math
from typing import NamedTuple

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, all_true
from napari_medgpu.dmri.models.priors import Prior
from napari_medgpu.dmri.solvers.batches import Batch
from napari_medgpu.dmri.solvers.mcmc import Chain
from napari_medgpu.dmri.solvers.problem import Problem, cpu_kernels, cuda_source

BLOCK = 64
USUAL_STAGES = 20

_LEAST_MEMBERS = 128
_BURN_IN_PER_SWEEP = 100
_LEAST_POSITIVE = 1e-30  # for a prior that holds a logarithm


class Tempering(NamedTuple):
    kept: float = 0.75
    """The effective share of the population that a stage leaves."""
    shrinking: float = 0.7
    """A step in the power is shortened by this factor until it does so."""
    octaves: float = 3.0
    """A move's share of a difference is spread evenly over about so many halvings, from 1 down."""
    leaps: float = 0.15
    """So many of the moves take the whole difference, which can carry a member from one mode to another."""
    attempts: float = 16.0
    """At drawing a first member that meets the constraints."""
    most_stages: float = 100.0


TEMPERING = Tempering()


def members_of(chain: Chain) -> int:
    return max(chain.samples + chain.samples % 2, _LEAST_MEMBERS)


def sweeps_of(chain: Chain) -> int:
    """Over the population, in each stage. The last has twice as many."""
    return max(math.ceil(chain.burn_in / _BURN_IN_PER_SWEEP), 1)


class Sampler:
    def __init__(self, problem: Problem, chain: Chain, priors: list[Prior]) -> None:
        self._problem = problem
        self._backend = problem.backend
        self._chain = chain
        is_free = np.array([name not in problem.fixed for name in problem.layout.names])
        rules = np.column_stack([*problem.bounds, np.array(priors), is_free])
        rules[:, 0] = np.where(rules[:, 2] != 0, np.maximum(rules[:, 0], _LEAST_POSITIVE), rules[:, 0])
        self._rules = self._backend.upload(rules, np.float32)
        if self._backend.is_gpu:
            self._gpu = self._backend.load(cuda_source(problem.code, "population"))
        else:
            self._cpu = cpu_kernels(problem.code, "population")

    def __call__(self, batch: Batch, scales: Array, places: Array, start: Array, sigma: Array) -> Array:
        """As `mcmc.Sampler`, for a known `sigma` in units of the scale. `start` gives what is fixed, and s0's size."""
        xp = self._backend.xp
        members = xp.zeros((members_of(self._chain), len(start) + 1, batch.voxels), np.float32)
        inputs = (batch.signals, scales, sigma, places, self._problem.table, self._rules)
        start = xp.ascontiguousarray(start)
        if self._backend.is_gpu:
            self._launch(batch, inputs, start, members)
        else:
            self._cpu.temper(*inputs, tuple(TEMPERING), self._chain.seed, sweeps_of(self._chain), start, members)
        members[:, -1] = xp.where(xp.isfinite(members[:, -1]), sigma, np.float32(np.inf))  # it held their energies
        return members

    def _launch(self, batch: Batch, inputs: tuple[Array, ...], start: Array, members: Array) -> None:
        xp = self._backend.xp
        tempering = np.array([tuple(TEMPERING)], [(name, np.float32) for name in Tempering._fields])
        powers = xp.where(inputs[1] > 0, np.float32(0), np.float32(1))
        spare = xp.empty_like(members)
        for stage in range(int(TEMPERING.most_stages)):
            self._gpu.launch(
                "temper", compute.blocks(batch.voxels, BLOCK), BLOCK,
                *inputs, tempering, self._chain.seed, stage, sweeps_of(self._chain), len(members),
                batch.measurements, batch.voxels, start, powers, members, spare,
            )  # fmt: skip
            batch.report(min(stage / USUAL_STAGES, 0.95))
            if stage % 4 == 3 and all_true(powers >= 1):
                break
