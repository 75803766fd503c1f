import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

from napari_medgpu import MedGPUError, compute
from napari_medgpu.compute import devices
from napari_medgpu.compute.memory import memory_limit


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has a reason of its own")
def test_without_cupy_auto_falls_back_and_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "_proved", set())
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "napari_medgpu.compute.cuda", raising=False)
    monkeypatch.delattr(compute, "cuda", raising=False)
    choice = compute.choose("auto")
    assert not choice.backend.is_gpu and "cuda12 or cuda13 extra" in choice.reason
    with pytest.raises(MedGPUError, match=r"Cannot use cuda: CuPy is not installed.*cpu"):
        compute.choose("cuda")


def test_auto_takes_a_gpu_and_a_missing_one_is_named(gpu):
    assert compute.choose("auto").backend.description.startswith("cuda:0 (")
    with pytest.raises(MedGPUError, match="there is no GPU 99"):
        compute.choose("cuda:99")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "", None, 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(MedGPUError, match="device must be"):
        compute.choose(name)


@pytest.mark.parametrize(
    ("text", "size"), [("2GB", 2 * 10**9), (" 1.5 g ", 15 * 10**8), ("512MiB", 2**29), ("4096", 4096), ("", None)]
)
def test_reads_the_memory_limit(monkeypatch, text, size):
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", text)
    assert memory_limit() == size


@pytest.mark.parametrize(
    ("name", "text"),
    [("MEDGPU_MEMORY_LIMIT", text) for text in ("lots", "-2GB", "0", "1,5GB", "50%")] + [("MEDGPU_THREADS", "0")],
)
def test_a_bad_setting_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(MedGPUError, match=name):
        compute.choose("cpu")


def test_a_gpu_job_is_held_to_its_budget_and_frees_its_memory(gpu, monkeypatch):
    import cupy

    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "100MB")
    with pytest.raises(MedGPUError, match=r"Too little GPU memory.*100 MB"), compute.on(gpu) as backend:
        backend.empty(30_000_000)
    kept = cupy.get_default_memory_pool().total_bytes()
    with compute.on(gpu) as backend:
        backend.empty(20_000_000)
    assert cupy.get_default_memory_pool().total_bytes() == kept


@pytest.mark.parametrize("dtype", ["f4", ">i2", "f8"])
def test_transfers_keep_every_value_of_a_strided_array(real_device, dtype):
    array = np.random.default_rng(0).integers(-999, 999, (3, 1501, 2, 1100)).astype(dtype)[::-1, :, 1, 3:]
    with compute.on(real_device) as backend:
        there = backend.upload(array, np.float32)
        back = backend.download(there + 1)
    assert isinstance(there, backend.xp.ndarray) and back.dtype == np.float32
    np.testing.assert_array_equal(back, array + 1)


@pytest.mark.parametrize("length", [0, 1, 9_000, 90_000, 900_000])
@pytest.mark.parametrize("dtype", ["?", "<f4", ">i2", "<c8"])
def test_an_upload_has_the_values_of_its_moment_while_kernels_run(gpu, length, dtype):
    array = np.random.default_rng(0).integers(0, 3, length).astype(dtype)
    expected = array.copy()
    with compute.on(gpu) as backend:
        busy = backend.xp.ones((4096, 4096), np.float32)
        busy @ busy @ busy
        there = backend.upload(array)
        array[:] = 0
        np.testing.assert_array_equal(backend.download(there), expected)


@pytest.mark.parametrize("length", [0, 1, 5000, 1 << 14, 100_003])
@pytest.mark.parametrize("share", [0, 1e-4, 0.5, 1])
def test_flags_are_counted_as_by_numpy(real_device, length, share):
    flags = np.random.default_rng(length).random((3, length)) < share
    with compute.on(real_device) as backend:
        there = backend.upload(flags)
        for given, known in (there, flags), (there[1], flags[1]), (there[::2, 1:], flags[::2, 1:]):
            found = compute.any_true(given), compute.all_true(given), compute.count_true(given)
            assert found == (known.any(), known.all(), known.sum())


def test_a_job_compiles_no_block_reductions_and_leaves_cupy_as_it_was(gpu):
    """These calls are private to CuPy. If an upgrade moves them, `compute/cuda.py` must follow."""
    import cupy

    before = cupy._core.get_reduction_accelerators()
    with compute.on(gpu):
        assert cupy._core.get_reduction_accelerators() == []
    assert cupy._core.get_reduction_accelerators() == before


def test_threads_keep_the_order_and_stop_when_cancelled(monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    assert compute.in_threads(lambda n: n * n, range(50)) == [n * n for n in range(50)]
    begun, cancelled = [], threading.Event()

    def work(part):
        begun.append(part)
        if part:
            cancelled.wait()
            threading.Event().wait(0.01)

    def cancel(part):
        assert threading.current_thread() is threading.main_thread()
        cancelled.set()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compute.in_threads(work, range(1000), cancel)
    assert len(begun) < 500


def test_overlapping_jobs_leave_blas_as_they_found_it():
    from threadpoolctl import threadpool_info

    before = threadpool_info()
    first, second = compute.on("cpu"), compute.on("cpu")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert threadpool_info() == before


def test_small_arrays_do_not_pin_the_memory_of_large_ones_that_were_freed(gpu, monkeypatch):
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "100MB")
    with compute.on(gpu) as backend:
        small = []
        for megabytes in (40, 50, 60, 90):
            assert backend.empty(megabytes * 10**6, np.uint8).nbytes == megabytes * 10**6
            small.append(backend.empty(10**6, np.uint8))


def test_a_job_gets_one_blas_thread_whichever_thread_starts_it():
    def fewest():
        with compute.on("cpu"):
            return min(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")

    with ThreadPoolExecutor(1) as pool:
        assert [fewest(), pool.submit(fewest).result(), fewest()] == [1, 1, 1]


def test_a_later_download_has_the_values_of_its_start_in_any_thread(real_device):
    with compute.on(real_device) as backend:
        array = backend.upload(np.arange(12).reshape(3, 4)) * 2
        arrived = backend.download_later(array + 1)
        array += 100
        np.testing.assert_array_equal(compute.in_background(arrived).result(), np.arange(1, 25, 2).reshape(3, 4))
