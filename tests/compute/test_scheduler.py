"""Jobs take turns on the device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from napari_medgpu.compute import turn


def test_jobs_run_one_at_a_time_in_the_order_in_which_they_asked():
    order = []

    def job(number, is_waiting):
        with turn(waiting=is_waiting.set):
            order.append(number)

    with ThreadPoolExecutor(3) as pool, turn():
        for number in range(3):
            pool.submit(job, number, is_waiting := threading.Event())
            assert is_waiting.wait(20)
        assert not order
    assert order == [0, 1, 2]


def test_a_job_may_take_its_turn_again_and_wait_for_a_frame():
    def frame():
        with turn("frame"):
            return "computed"

    with ThreadPoolExecutor(1) as pool, turn(), turn():
        assert pool.submit(frame).result(20) == "computed"


def test_a_job_that_gives_up_waiting_holds_up_no_other():
    def job(waiting):
        with turn(waiting=waiting):
            return "ran"

    with ThreadPoolExecutor(1) as pool:
        with turn(), pytest.raises(ZeroDivisionError):
            pool.submit(job, lambda: 1 / 0).result(20)
        assert pool.submit(job, lambda: 1 / 0).result(20) == "ran"
