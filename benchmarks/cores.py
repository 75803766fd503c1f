"""The CPU path of each field on all cores, beside the same job on one."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TypeAlias
from unittest import mock

import numpy as np

import napari_medgpu as mg
from benchmarks import clustering, deconvolution, deformable, denoising, dwi_preprocessing, group, subject
from benchmarks.timing import Row, brain_mask, measure, noise, seconds
from napari_medgpu.compute import in_threads, single_threaded_blas, thread_count

Job: TypeAlias = tuple[str, Callable[..., object]]


def jobs() -> Iterator[Job]:
    """Each takes a core 5 to 30 s."""
    mask = brain_mask(group.VOXELS)
    test = partial(mg.fmri.group_test, group.study(group.SUBJECTS, mask), mask=mask)
    yield "`fmri.group_test`, 49 x 230,000, 10,000 shuffles", partial(test, n_permutations=10_000)
    yield "The same with TFCE, 1,000 shuffles", partial(test, n_permutations=1000, inference="tfce")

    test = partial(mg.fmri.subject_test, *subject.scan((200, 22, 64, 64), 3.0, 2.0), n_permutations=1000)
    yield "`fmri.subject_test`, 64x64x22x200, 1,000 permutations", test

    ball = denoising.beating_ball((20, 112, 128, 128))
    yield "`denoise.adaptive`, 128x128x112x20", partial(mg.denoise.adaptive, ball)

    scan, inside = deconvolution.brain(230_000, {0: 6, 1000: 32, 2000: 64})
    yield "`dmri.fit` NODDI, 230,000 x 102", partial(mg.dmri.fit, scan, "noddi", mask=inside)

    scan, inside = deconvolution.brain(230_000, {0: 6, 3000: 96})
    deconvolve = partial(mg.dmri.deconvolve, scan, mask=inside)
    yield "`dmri.deconvolve`, one tissue, 230,000 x 102", deconvolve
    fod = deconvolve(device="cpu")["fod"]
    yield "`tracts.track`, 200,000 seeds", partial(mg.tracts.track, fod, inside, mask=inside, count=200_000)

    scan = dwi_preprocessing.scan_and_reverse((36, 52, 52), 4.0)[0]
    yield "`dmri.preprocess`, 52x52x36x105", partial(mg.dmri.preprocess, scan, phase_direction="j")

    register = partial(mg.register.align, *deformable.brains(1), model="deformable")
    yield "`register.align`, affine and deformable, 1 mm brains", register

    kmeans = partial(mg.cluster.kmeans, clustering.image_of("noise", 1 << 20, 16), 128, max_iter=50, tol=0)
    yield "`cluster.kmeans`, 1,048,576 x 16, k = 128, 50 iterations", kmeans


def _ceilings() -> Iterator[Job]:
    """What the machine itself gives to work that is shared perfectly."""
    matrix = noise((1024, 1024))

    def multiply() -> None:
        with single_threaded_blas():
            in_threads(lambda _: float((matrix @ matrix)[0, 0]), range(128))

    yield "For scale: independent matrix products", multiply
    source, target = np.ones((2, 64, 1 << 22), np.float32)
    yield (
        "For scale: adding 1 GB to another",
        lambda: in_threads(lambda row: np.add(source[row], target[row], out=target[row]), range(64)),
    )


def row_of(job: str, on_all: float, on_one: float) -> Row:
    note = f"{on_one / on_all:.1f} times as fast on {thread_count()} cores"
    return {"job": job, "seconds": on_all, "peer": "one core", "peer_seconds": on_one, "note": note}


def run(device: str, quick: bool) -> Iterator[Row]:
    return compared(chain(jobs(), _ceilings()), quick)


def compared(named_jobs: Iterator[Job], quick: bool) -> Iterator[Row]:
    if quick or thread_count() == 1:
        yield {"job": "All cores beside one", "note": "not timed: it needs several cores, and the full sizes"}
        return
    with warnings.catch_warnings(action="ignore", category=mg.MedGPUWarning):
        for name, job in named_jobs:
            on_cpu = partial(job, device="cpu") if "device" in inspect.signature(job).parameters else job
            on_all = measure(on_cpu, repeats=1)["seconds"]
            assert isinstance(on_all, float)
            with mock.patch.dict(os.environ, MEDGPU_THREADS="1"):
                on_one = seconds(on_cpu)
            yield row_of(name, on_all, on_one)
