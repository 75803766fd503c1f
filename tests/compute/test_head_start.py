import os
import subprocess
import sys

import numpy as np
import pytest

from napari_medgpu import compute
from napari_medgpu.compute.nvrtc_process import compiler_process
from napari_medgpu.compute.usual_operations import usual_operations


def test_another_process_compiles_and_outlives_a_faulty_source():
    pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed (the nvrtc dependency group)")
    source = 'extern "C" __global__ void NAME(int* out) { *out = 1; }'
    with compiler_process() as cubin_of:
        assert cubin_of(source + "fault", ["-arch=sm_75"]) == b""
        cubin = cubin_of(source, ["-arch=sm_75", "-DNAME=named_by_option"])
    assert cubin.startswith(b"\x7fELF") and b"named_by_option" in cubin


def test_the_usual_operations_give_numpys_values(gpu):
    with compute.on(gpu) as backend:
        for ours, numpys in zip(usual_operations(backend.xp), usual_operations(np), strict=True):
            found, expected = ours(), numpys()
            if expected is not None:
                np.testing.assert_allclose(compute.to_host(found), expected, rtol=1e-6, err_msg=str(numpys))


SCRIPT = """
import sys, threading, time
from pathlib import Path
import cupy, numpy as np
from napari_medgpu.compute.head_start import head_start

with head_start():  # a command that ends at once must leave the work to the next
    pass
with head_start():
    while any(thread.name == "medgpu head start" for thread in threading.enumerate()):
        time.sleep(0.05)
ahead = len(list(Path(sys.argv[1]).iterdir()))
values = np.arange(12, dtype=np.float32).reshape(3, 4)
on_gpu = cupy.asarray(values)
assert (cupy.sqrt(on_gpu * on_gpu[0] + 2.0).get() == np.sqrt(values * values[0] + 2)).all()
print(ahead, len(list(Path(sys.argv[1]).iterdir())))
"""


def test_a_new_cache_gets_the_usual_kernels_once(gpu, tmp_path):
    def kernels_before_and_after_a_job():
        environment = os.environ | {"CUPY_CACHE_DIR": str(tmp_path), "MEDGPU_THREADS": "9", "CUPY_NVRTC_USE_PCH": "1"}
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], env=environment)
        return [int(word) for word in printed.split()]

    before, after = kernels_before_and_after_a_job()
    assert before == after > 150
    for path in tmp_path.iterdir():
        if b"usual_operations" not in path.read_bytes():
            path.unlink()
    assert kernels_before_and_after_a_job()[0] < 5
