"""Every kernel in the package compiles for old and new cards, and runs on the host to the CPU path's result."""

from pathlib import Path

import numpy as np
import pytest
from support import emulator
from support.nvrtc import compile_for

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.compute.kernels import signatures


def tiny_jobs():
    """Between them, these must launch every kernel. Each is an operator, and the maps on which the devices agree."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(32, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    bvals = np.repeat([0, 1000, 2500], [2, 15, 15])
    signal = sum(np.exp(-bvals * 1e-3 * (across + 1.2 * vectors[:, 0] ** 2)) for across in (0.1, 0.6))
    dwi = mg.Volume(
        signal[:, None, None, None] + rng.normal(0, 0.005, (32, 1, 2, 3)), gradients=mg.dmri.Gradients(bvals, vectors)
    )
    noise = rng.normal(size=(40, 4, 5, 6))
    for image in (noise[0, 0], noise[0], noise[:3]):
        yield lambda device, image=image: mg.denoise.adaptive(image, device=device)
    for features in (1, 40):
        yield lambda device, n=features: mg.cluster.kmeans(noise[:n], 3, device=device)["labels"].data
    kinds = {"inference": ("mass", "tfce"), "cluster_threshold": 1}
    yield lambda device: np.log(mg.fmri.group_test(noise[:4], **kinds, device=device).tables["null"])
    yield lambda device: mg.dmri.fit(dwi, "tensor", device=device)["fa"].data
    yield lambda device: mg.dmri.fit(dwi, "noddi", device=device)["ndi"].data
    chain = {"sampler": "mcmc", "burn_in": 2, "length": 2, "thin": 1, "keep": "predicted"}
    yield lambda device: mg.dmri.fit(dwi, "ball-sticks", sticks=1, **chain, device=device)["predicted"].data


def test_every_kernel_runs_on_the_host_and_compiles_for_turing_and_hopper(emulated):
    emulator.launched.clear()
    for job in tiny_jobs():
        np.testing.assert_allclose(job(emulated), job("cpu"), atol=1e-3)
    for path in Path(mg.__file__).parent.rglob("*.cu"):
        text = compute.read_source(path)
        ran = {name for source, name in emulator.launched if text in source}
        assert ran >= set(signatures(text)) and ran, f"no job in tiny_jobs launches all the kernels of {path.name}"
        assert len(signatures(text)) == text.count("__global__")
    for source in {source for source, _ in emulator.launched}:
        for architecture in ("sm_75", "sm_90"):
            assert f"for '{architecture}'" in compile_for(source, architecture)


SCALE = """extern "C" __global__ void scale(float* values, double factor, int count) {
  if (threadIdx.x < count) values[threadIdx.x] *= factor * SIGN;
}"""


@pytest.mark.parametrize("fixture", ["gpu", "emulated"])
def test_a_launch_converts_numbers_and_refuses_the_wrong_array(request, fixture):
    with compute.on(request.getfixturevalue(fixture)) as backend:
        kernels, values = backend.load(SCALE, SIGN=-1), backend.xp.ones(4, np.float32)
        kernels.launch("scale", 1, 32, values, 2, np.int64(3))
        assert values.tolist() == [-2, -2, -2, 1]
        for wrong in (values.astype(np.float64), values[::2], [1.0]):
            with pytest.raises(TypeError, match=r"scale\(values\) needs"):
                kernels.launch("scale", 1, 32, wrong, 2, 1)
        with pytest.raises(OverflowError):
            kernels.launch("scale", 1, 32, values, 2, np.int64(2**31))
