"""Running on either device: device choice, kernels, the memory budget, tiles, transfers, progress and threads."""

from napari_medgpu.compute.arrays import Array, array_module, empty_beside, is_cupy, is_dask, to_host
from napari_medgpu.compute.backend import Backend, Work
from napari_medgpu.compute.blas import single_threaded_blas
from napari_medgpu.compute.devices import Choice, choose, on
from napari_medgpu.compute.executor import Client, Executor, Part
from napari_medgpu.compute.flags import all_true, any_true, count_true
from napari_medgpu.compute.kernels import Kernels, blocks, read_source
from napari_medgpu.compute.limits import free_memory
from napari_medgpu.compute.products import product
from napari_medgpu.compute.progress import Progress, ProgressCallback, announce, cancellable
from napari_medgpu.compute.scheduler import turn
from napari_medgpu.compute.sharing import executor_for
from napari_medgpu.compute.threads import in_background, in_threads, spans, thread_count
from napari_medgpu.compute.tiles import Tile, plan_tiles, process_tiles

__all__ = [
    "Array",
    "Backend",
    "Choice",
    "Client",
    "Executor",
    "Kernels",
    "Part",
    "Progress",
    "ProgressCallback",
    "Tile",
    "Work",
    "all_true",
    "announce",
    "any_true",
    "array_module",
    "blocks",
    "cancellable",
    "choose",
    "count_true",
    "empty_beside",
    "executor_for",
    "free_memory",
    "in_background",
    "in_threads",
    "is_cupy",
    "is_dask",
    "on",
    "plan_tiles",
    "process_tiles",
    "product",
    "read_source",
    "single_threaded_blas",
    "spans",
    "thread_count",
    "to_host",
    "turn",
]
