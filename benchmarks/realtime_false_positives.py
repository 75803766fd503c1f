"""The family-wise error of the live map in runs with no activity: the table in docs/methods/realtime.md.

python -m benchmarks.realtime_false_positives [--runs 1000] [--processes N] [--noise-model ols] [--effect 1]

Each run gets a random design, and is fed to a session volume by volume. The map is looked at after every volume,
and a look is an error if any voxel lies beyond the threshold, in either direction. With --effect, a cube of voxels
responds by so many times the white noise's SD, and the table gives how often it is found.
"""

import argparse
import multiprocessing
import os
import sys
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage, signal, stats

import napari_medgpu as mg

TRS = (0.4, 0.5, 1.0, 2.0, 3.0)
SHAPE = (8, 14, 14)
ACTIVE = np.s_[3:6, 6:9, 6:9]


def slow_noise(rng: np.random.Generator, shape: tuple[int, ...], tr: float, seconds: float) -> np.ndarray:
    """Of variance 1 and with this time constant, along the first axis."""
    kept = np.exp(-tr / seconds)
    shocks = rng.standard_normal(shape, np.float32)
    shocks[1:] *= np.sqrt(1 - kept**2)
    return np.asarray(signal.lfilter([1], [1, -kept], shocks, axis=0))


def null_run(rng: np.random.Generator, tr: float, volumes: int, shape: tuple[int, ...] = SHAPE) -> mg.Volume:
    """White noise, slow noise of half its SD with a time constant of 6 s, breathing, a pulse, and drift.

    In half of the runs the slow noise's strength varies over space, and in half the rhythms wander.
    """
    field = ndimage.gaussian_filter(rng.normal(size=shape), 1, mode="wrap")
    strength = 0.5 * np.exp(rng.choice([0, 0.6]) * field / field.std())
    noise = rng.standard_normal((volumes, *shape), np.float32) + strength * slow_noise(rng, (volumes, *shape), tr, 6)
    wander = rng.choice([0, 0.05])
    for hertz in (0.3, rng.uniform(0.9, 1.3)):
        phase = 2 * np.pi * tr * np.cumsum(hertz * (1 + wander * slow_noise(rng, (volumes,), tr, 10)))
        noise += np.tensordot(np.column_stack([np.cos(phase), np.sin(phase)]), rng.normal(0, 0.5, (2, *shape)), 1)
    noise += np.multiply.outer(np.linspace(-1, 1, volumes) ** 2, rng.normal(0, 3, shape))
    return mg.Volume(np.float32(1000 + 10 * noise), np.diag([3, 3, 3, 1]), tr=tr)


def random_events(rng: np.random.Generator, seconds: float) -> np.ndarray:
    """Regular blocks of 10 to 30 s, such blocks at random, or brief events, in equal shares."""
    kinds = [np.tile(rng.uniform(10, 30, 2), 100), rng.uniform(10, 30, 200), rng.uniform(2, 8, 1000)]
    lengths = kinds[rng.integers(len(kinds))]
    onsets = np.cumsum(lengths)[::2] - rng.uniform(0, lengths[0])
    return np.column_stack([onsets, lengths[1::2]])[onsets < seconds]


def response(events: np.ndarray, tr: float, volumes: int) -> np.ndarray:
    """A double gamma's answer to the events, which is 1 in a long block."""
    step = 0.1
    times = np.arange(0, volumes * tr, step)
    shape = stats.gamma.pdf(times, 6) - stats.gamma.pdf(times, 16) / 6
    during = ((times >= events[:, :1]) & (times < events.sum(axis=1, keepdims=True))).any(axis=0)
    return np.interp(tr * np.arange(volumes), times, signal.fftconvolve(during, shape / shape.sum())[: len(times)])


def trial(tr: float, seconds: float, shape: tuple[int, ...], effect: float, seed: int, **options: Any) -> list[bool]:
    """For each volume, whether a voxel was beyond the threshold."""
    rng = np.random.default_rng([seed, round(1000 * tr)])
    volumes = round(seconds / tr)
    run = null_run(rng, tr, volumes, shape)
    events = random_events(rng, seconds)
    run.data[:, *ACTIVE] += 10 * effect * response(events, tr, volumes)[:, None, None, None]
    reference = run.with_data(run.data[0])
    found = []
    with mg.fmri.RealTimeSession(reference, {"task": events}, n_volumes=volumes, motion=False, **options) as session:
        for frame in run.data:
            session.add(frame)
            t = session.statistic()
            found.append(t is not None and (t.data[ACTIVE] if effect else abs(t.data)).max() > session.threshold())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--trs", type=float, nargs="+", default=TRS)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--shape", type=int, nargs=3, default=SHAPE, help="in voxels of 3 mm")
    parser.add_argument("--effect", type=float, default=0)
    parser.add_argument("--fwhm", type=float)
    parser.add_argument("--noise-model", default="ar")
    parser.add_argument("--seed", type=int, default=10_000, help="the first")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    high = stats.binom.interval(0.995, options.runs, 0.05)[1] / options.runs
    print(f"The 99.5% binomial interval around 5% ends at {high:.1%}.\n")
    print("| TR | In the first half | After any volume | After the last |\n|---|---|---|---|")
    if options.processes > 1:
        os.environ.update(MEDGPU_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    settings = {"fwhm": options.fwhm, "noise_model": options.noise_model, "device": options.device}
    seeds = range(options.seed, options.seed + options.runs)
    worst = 0.0
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for tr in options.trs:
            found = np.array(
                pool.map(partial(trial, tr, options.seconds, tuple(options.shape), options.effect, **settings), seeds)
            )
            rates = [looks.any(axis=1).mean() for looks in (found[:, : found.shape[1] // 2], found, found[:, -1:])]
            worst = max(worst, *rates)
            print(f"| {tr:g} s | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
    sys.exit(0 if options.effect or worst <= high else "The live map is too liberal.")


if __name__ == "__main__":
    main()
