"""`dmri.fit` at its edges: a model's first use, a large scan in little memory, and the GPU threads for each voxel."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import numpy as np

import napari_medgpu as mg
from benchmarks.diffusion import protocol, simulate
from benchmarks.timing import Row, measure
from napari_medgpu.dmri.solvers import levenberg, mcmc

_FIRST_USE = """
import sys, time, numpy as np, napari_medgpu as mg
from benchmarks.diffusion import protocol, simulate
gradients = protocol(102)
scan = simulate(gradients, 8)[0][:, None, None]
sampled = {"gamma": True, "sampler": "mcmc"}
for model, options in [("tensor", {}), ("noddi", {}), ("noddi-bingham", {}), ("ball-sticks", sampled)]:
    print(mg.dmri.fit(scan, model, gradients=gradients, device=sys.argv[1], **options).seconds)
"""
_FIRST_NAMES = ("the tensor, which the others start from", "NODDI", "NODDI-Bingham", "ball and 2 sticks by MCMC")


def run(device: str, quick: bool) -> Iterator[Row]:
    yield from first_uses(device)
    if device != "cpu" and not quick:
        yield within_a_budget(device)
        yield from lanes(device)


def first_uses(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: folder for name in ("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")}
        command = [sys.executable, "-c", _FIRST_USE, device]
        times = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, check=True).stdout
    for name, time in zip(_FIRST_NAMES, times.split(), strict=True):
        yield {"job": f"`dmri.fit` with empty caches, in turn: {name}", "first_call_seconds": float(time)}


def within_a_budget(device: str) -> Row:
    import cupy

    gradients = protocol(288)
    scan = simulate(gradients, 800_000)[0].reshape(-1, 80, 100, 100)
    fit = partial(mg.dmri.fit, scan, "noddi", gradients=gradients, device=device)
    whole, peak = fit(), 0

    def watch(done: int, total: int) -> None:
        nonlocal peak
        free, size = cupy.cuda.runtime.memGetInfo()
        peak = max(peak, size - free - before)

    free, size = cupy.cuda.runtime.memGetInfo()
    before = size - free
    with patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="2GB"):
        row, limited = measure(fit, 3), fit(progress=watch)
    is_same = all(np.array_equal(whole[name].data, limited[name].data) for name in whole)
    note = f"{'the same' if is_same else 'OTHER'} maps as without a limit; the card's use rose by {peak / 1e9:.2f} GB"
    return {"job": "`dmri.fit` NODDI, 800,000 x 288, within 2 GB", "note": note} | row


def lanes(device: str) -> Iterator[Row]:
    """With the scan on the device, so that the kernels are most of the time."""
    import cupy

    for measurements in (30, 100, 300):
        gradients = protocol(measurements)
        scan = cupy.asarray(simulate(gradients, 230_000)[0][:, None, None])
        fit = partial(mg.dmri.fit, scan, gradients=gradients, device=device)
        chain = {"gamma": True, "sampler": "mcmc", "burn_in": 100, "length": 100}
        for name, module, job in (
            ("NODDI", levenberg, partial(fit, "noddi")),
            ("200 sweeps of ball and 2 sticks", mcmc, partial(fit, "ball-sticks", **chain)),
        ):
            times, chosen = [], module.lanes_for(measurements)
            for count in (1, 2, 4, 8, 16, 32):
                if module is mcmc and measurements > 150 * count:  # the signals would not fit in shared memory
                    continue
                with patch.object(module, "lanes_for", return_value=count):
                    time = f"{count}: {1000 * float(str(measure(job, 2)['seconds'])):.0f}"
                times.append(f"**{time}**" if count == chosen else time)
            note = f"ms for each number of threads, with ours in bold: {', '.join(times)}"
            yield {"job": f"{name}, 230,000 x {measurements} on the device", "note": note}
