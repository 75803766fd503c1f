import multiprocessing
import sys
import threading
import time

import numpy as np
import pytest

from napari_medgpu import compute
from napari_medgpu.compute.threads import made_ahead


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "4")


def threads_at_work():
    together = threading.Barrier(4, timeout=10)
    return set(compute.in_threads(lambda _: (together.wait(), threading.current_thread())[1], range(4)))


def test_no_more_parts_run_at_once_than_are_allowed():
    together = threading.Barrier(2, timeout=10)
    threads = compute.in_threads(lambda _: (together.wait(), threading.current_thread())[1], range(8), most=2)
    assert len(set(threads)) == 2


def test_threads_serve_again():
    threads_at_work()
    alive = set(threading.enumerate())  # an earlier job may have left a team of more than four
    assert threads_at_work() <= alive


def test_calls_nest():
    sums = compute.in_threads(lambda n: sum(compute.in_threads(lambda m: n * m, range(9))), range(20))
    assert sums == [36 * n for n in range(20)]


def test_no_part_is_still_at_work_after_an_error():
    at_work = set()

    def work(number):
        if number == 0:
            time.sleep(0.01)
            raise KeyError
        at_work.add(number)
        time.sleep(0.05)
        at_work.remove(number)

    with pytest.raises(KeyError):
        compute.in_threads(work, range(100))
    assert not at_work


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_process_starts_its_own():
    threads_at_work()
    child = multiprocessing.get_context("fork").Process(target=threads_at_work, daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "shapes", [((9001, 70), (70, 81)), ((61, 70), (70, 12_001)), ((61, 70), (301, 70, 53)), ((61, 70), (2, 70, 7001))]
)
def test_a_large_product_is_right_and_the_same_on_any_cores(shapes, monkeypatch):
    left, right = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
    with compute.on("cpu"):
        on_four = compute.product(left, right)
        in_a_worker = compute.in_threads(lambda _: compute.product(left, right), range(2))[0]
        monkeypatch.setenv("MEDGPU_THREADS", "1")
        on_one = compute.product(left, right)
    np.testing.assert_allclose(on_four, left.astype(float) @ right, atol=1e-4)
    assert np.array_equal(on_four, on_one) and np.array_equal(on_four, in_a_worker)


def test_progress_is_told_in_order_and_may_stop_the_work():
    begun, told = [], []

    def work(number):
        begun.append(number)
        time.sleep(0.01)

    def done(number):
        told.append(number)
        if number == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compute.in_threads(work, range(10_000), done)
    assert told == list(range(6))
    assert len(begun) < 10_000


def test_callers_in_several_threads_each_get_their_own_outputs(monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "16")

    def call_often(number):
        return all(
            compute.in_threads(number.__mul__, range(n % 40)) == [number * i for i in range(n % 40)] for n in range(300)
        )

    assert compute.in_threads(call_often, range(4)) == [True] * 4


def test_items_that_are_made_ahead_keep_their_order_and_their_error():
    made = []
    is_ahead = threading.Event()

    def items():
        for number in range(6):
            made.append(number)
            if number == 2:
                is_ahead.set()
            yield number
        raise ValueError("the last")

    coming = made_ahead(items(), 3)
    assert is_ahead.wait(10) and made == [0, 1, 2]
    assert [next(coming) for _ in range(6)] == list(range(6))
    with pytest.raises(ValueError, match="the last"):
        next(coming)
    assert list(made_ahead(iter("ab"), 5)) == ["a", "b"]
