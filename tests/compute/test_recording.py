"""Work that is recorded once, and replayed on new values."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from napari_medgpu import compute

VALUES = np.random.default_rng(0).normal(size=(5, 100_000)).astype(np.float32)


def work(values, offset):
    return (values * values + offset) * values, -values


def check(backend, replay, values):
    cubed, negated = map(backend.download, replay(values, values[:1]))
    np.testing.assert_allclose(cubed, values**3 + values[0] * values, atol=1e-4)
    np.testing.assert_array_equal(negated, -values)


def test_a_replay_takes_new_values_and_leaves_later_arrays_alone(device):
    with compute.on(device) as backend:
        replay = backend.recorded(work, VALUES[0], VALUES[0, :1])
        later = [backend.xp.full(VALUES.shape[1], 7, np.float32) for _ in range(10)]
        for values in VALUES:
            check(backend, replay, values)
        assert all((array == 7).all() for array in later)


def test_a_gpu_replays_without_python(gpu):
    calls = []
    with compute.on(gpu) as backend:
        replay = backend.recorded(lambda *arrays: calls.append(1) or work(*arrays), VALUES[0], VALUES[0, :1])
        calls.clear()
        check(backend, replay, VALUES[1])
    assert not calls


def test_a_failed_recording_raises_its_own_error_and_leaves_the_gpu_usable(gpu):
    errors = [ValueError("while recording"), None]

    def failing(*arrays):
        results = work(*arrays)
        if error := errors.pop():
            raise error
        return results

    with compute.on(gpu) as backend:
        with pytest.raises(ValueError, match="while recording"):
            backend.recorded(failing, VALUES[0], VALUES[0, :1])
        check(backend, backend.recorded(work, VALUES[0], VALUES[0, :1]), VALUES[1])


def test_another_thread_may_run_a_whole_job_during_a_recording(gpu):
    def job():
        with compute.on(gpu) as backend:
            large = backend.upload(np.ones((2048, 2048), np.float32))
            return backend.download(large @ large).mean()

    def interrupted(*arrays):
        first, _ = work(*arrays)
        means.append(pool.submit(job).result())
        return first, -arrays[0]

    means = []
    with compute.on(gpu) as backend, ThreadPoolExecutor(1) as pool:
        check(backend, backend.recorded(interrupted, VALUES[0], VALUES[0, :1]), VALUES[1])
    assert means == [2048, 2048]


def test_iterations_keep_their_state_and_leave_other_arrays_alone(device):
    with compute.on(device) as backend:
        state = backend.upload(VALUES[0]).copy()
        calls = []

        def step():
            calls.append(1)
            state[...] = 0.5 * state + 1
            return 2 - state

        later = []
        for number, distance in enumerate(islice(backend.iterations(step), 6), 1):
            later.append(backend.xp.full(len(state), 7, np.float32))
            np.testing.assert_allclose(backend.download(distance), (2 - VALUES[0]) / 2**number, atol=1e-6)
        assert all((array == 7).all() for array in later)
        assert len(calls) == (2 if compute.is_cupy(state) else 6)
