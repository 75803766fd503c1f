"""The jobs of every `tiny_*.py`. Run as a script, this runs them on a GPU, for `scripts/sanitize`."""

import runpy
import sys
from pathlib import Path


def tiny_jobs(field="*"):
    """Between them, these must launch every kernel. Each takes a device, and gives maps on which the devices agree."""
    for path in sorted(Path(__file__).parents[1].glob(f"{field}/tiny_*.py")):
        if path.parent != Path(__file__).parent:
            yield from runpy.run_path(str(path))["jobs"]()


if __name__ == "__main__":
    import cupy

    from napari_medgpu.compute.pool import JobPool

    JobPool.malloc = lambda _, size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)  # a pool would hide overruns
    print(f"Ran {len([job('cuda') for job in tiny_jobs(*sys.argv[1:])])} jobs.")
