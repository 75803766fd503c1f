"""A backend that runs the real CUDA kernels, through the real launch call, on the host (see cuda_on_host.h)."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

from napari_medgpu.compute.backend import Backend
from napari_medgpu.compute.kernels import Kernels, signatures, with_defines

HEADER = Path(__file__).with_name("cuda_on_host.h")
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing", "-w"]
FLAGS += ["-fsanitize=alignment,bounds", "-fno-sanitize-recover=all"]
FAULTS = {1: "deadlocked at a barrier", 2: "overran its dynamic shared memory", 3: "got arguments of the wrong size"}
OBSTACLE = (
    None if shutil.which("g++") and sys.platform == "linux" else "running kernels on the host needs Linux and g++"
)

launched = set()
"""(source, kernel name) for every launch so far."""
_one_at_a_time = threading.Lock()


class EmulatedBackend(Backend):
    is_gpu = True

    def _describe(self):
        return "cuda:0 (emulated on the host)"

    def empty(self, shape, dtype=np.float32):
        """Poisoned, so that a value that no kernel wrote shows."""
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 0xFF
        return array

    def recorded(self, work, *examples):
        """As on a GPU, each call overwrites the last one's results, and `work` may not download."""
        kept = []

        def replay(*arrays):
            assert [(a.shape, a.dtype) for a in arrays] == [(a.shape, a.dtype) for a in examples]
            with mock.patch.object(self, "download", side_effect=AssertionError("a recording cannot download")):
                results = work(*(array.copy() for array in arrays))
            kept[:] = kept or results
            for target, result in zip(kept, results, strict=True):
                if result is not None:
                    target[...] = result
            return tuple(kept)

        return replay

    def load(self, source, **defines):
        return _compile(with_defines(source, defines))


def _built(text, suffix, *options):
    """What g++ makes with `text` as its standard input. It is kept, by that text, for later runs."""
    folder = Path(tempfile.gettempdir(), f"medgpu-host-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    target = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}{suffix}"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, *options, "-o", partial]
        built = subprocess.run(command, input=text, text=True, capture_output=True)
        assert built.returncode == 0, built.stderr
        partial.replace(target)
    return target


@cache
def _prelude():
    """A line that includes the header precompiled, since parsing it takes longer than compiling most kernels."""
    version = subprocess.run(["g++", "--version"], text=True, capture_output=True).stdout.splitlines()[0]
    compiled = _built(f"// {version} {FLAGS}\n{HEADER.read_text()}", ".h.gch", "-xc++-header", HEADER)
    return f'#include "{compiled.with_suffix("")}"\n'


@cache
def _compile(source):
    entries = "".join(
        f'\nextern "C" int launch_{name}(const unsigned* shape, void** values, const size_t* sizes)'
        f" {{ return host::launch({name}, shape, values, sizes); }}"
        for name in signatures(source)
    )
    library = ctypes.CDLL(str(_built(_prelude() + source + entries, ".so", "-shared", "-xc++", "-")))

    def launch(name, grid, block, packed, shared):
        assert min(grid + block) > 0 and max(grid[1:]) < 65536, f"{name}: a GPU refuses the grid {grid}"
        assert np.prod(block) <= 1024 and block[2] <= 64 and shared <= 48 << 10, f"{name}: a GPU refuses this block"
        pointers = [is_pointer for _, _, is_pointer in signatures(source)[name]]
        values = [
            np.array(value.ctypes.data if is_pointer and isinstance(value, np.ndarray) else value)
            for is_pointer, value in zip(pointers, packed, strict=True)
        ]
        with _one_at_a_time:
            status = getattr(library, f"launch_{name}")(
                (ctypes.c_uint * 7)(*grid, *block, shared),
                (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
                (ctypes.c_size_t * len(values))(*(value.nbytes for value in values)),
            )
        assert status == 0, f"{name} {FAULTS[status]}"
        launched.add((source, name))

    return Kernels(source, launch, np.ndarray)
