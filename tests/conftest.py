"""Fixtures for the whole suite.

A test that takes `device` runs on the CPU, on a GPU, and with the CUDA kernels emulated on the host, so it must be
tiny. One that takes `real_device` leaves the emulation out.
"""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from support import emulator

from napari_medgpu.compute import devices, thread_count

if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever is imported, so examples would depend on the tests that ran before.
providers._get_local_constants = lambda: providers._local_constants

DATA = Path(os.environ.get("MEDGPU_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("canvas") and os.environ.get("QT_QPA_PLATFORM") == "offscreen":
        pytest.skip("needs a display with OpenGL")


@pytest.fixture(autouse=True)
def _a_modest_machine(monkeypatch):
    """Each thread needs memory of its own, and the tests' tight budgets are too small for dozens."""
    monkeypatch.delenv("MEDGPU_MEMORY_LIMIT", raising=False)
    monkeypatch.setenv("MEDGPU_THREADS", str(min(thread_count(), 8)))


@pytest.fixture(scope="session", autouse=True)
def _own_settings_folder(tmp_path_factory):
    """Keeps the tests' cluster key out of the developer's settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
        yield


@pytest.fixture(scope="session")
def data():
    """`data("fmri/task_av/bold.nii.gz")` is the path of a real scan. The test is skipped where that is absent."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"needs the real data {name} (set MEDGPU_TEST_DATA)")
        return DATA / name

    return find


@pytest.fixture
def emulated(monkeypatch):
    """Makes the device "cuda" run its kernels on the host."""
    if emulator.OBSTACLE:
        pytest.skip(emulator.OBSTACLE)
    monkeypatch.setattr(devices, "gpu_obstacle", lambda index: None)
    monkeypatch.setattr(devices, "open_gpu", lambda index: emulator.EmulatedBackend())
    return "cuda"


@pytest.fixture
def gpu():
    if devices.gpu_obstacle(0):
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "gpu"])
def real_device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "gpu", "emulated"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)
