"""One job on the workers of a local cluster, beside one device. With a single GPU, this shows what sharing costs."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import napari_medgpu as mg
from benchmarks import denoising, diffusion, group, subject
from benchmarks.timing import Row, brain_mask, seconds


def run(device: str, quick: bool) -> Iterator[Row]:
    device, count = device.partition(":")[0], 100 if quick else 10_000
    mask, gradients = brain_mask(500 if quick else 230_000), diffusion.protocol(102)
    dwi = np.zeros((len(gradients), *mask.shape), np.float32)
    dwi[:, mask] = diffusion.simulate(gradients, int(mask.sum()))[0]
    shape = (20, 56, 64, 64) if quick else (20, 224, 256, 256)
    jobs = {
        f"group TFCE, 49 x {mask.sum():,}, {count:,} shuffles": partial(
            mg.fmri.group_test, group.study(49, mask), mask=mask, inference="tfce", n_permutations=count
        ),
        f"one subject, 64x64x22x200, {count:,} permutations": partial(
            mg.fmri.subject_test, *subject.scan((200, 22, 64, 64), 3.0, 2.0), n_permutations=count
        ),
        f"ball and 2 sticks by MCMC, {mask.sum():,} x 102": partial(
            mg.dmri.fit, dwi, "ball-sticks", gradients=gradients, mask=mask, gamma=True, sampler="mcmc"
        ),
        f"denoising, {'x'.join(map(str, shape[::-1]))}": partial(mg.denoise.adaptive, denoising.beating_ball(shape)),
    }
    with mg.connect(device=device, workers=2) as client:
        for name, job in jobs.items():
            alone, shared = partial(job, device=device), partial(job, device=device, client=client)
            difference = _difference(alone(), shared())  # these calls also compile
            yield {
                "job": f"Two workers on one device: {name}",
                "seconds": seconds(shared),
                "peer": "one process",
                "peer_seconds": seconds(alone),
                "note": f"the results differ by {difference:.2g} at most" if difference else "the results are equal",
            }


def _difference(one: mg.Result | np.ndarray, other: mg.Result | np.ndarray) -> float:
    pairs = [(one[name].data, other[name].data) for name in one] if isinstance(one, mg.Result) else [(one, other)]
    return max(float(np.nanmax(np.abs(np.subtract(a, b, dtype=np.float32)))) for a, b in pairs)
