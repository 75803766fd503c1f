import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture(scope="session")
def simulated():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "simulated_dwi.py")))


@pytest.fixture(scope="session")
def brain(simulated):
    return simulated.Brain((26, 38, 32), 5.0)


@pytest.fixture(scope="session")
def moved(simulated, brain):
    """A small scan with every fault of the step motion."""
    gradients = simulated.protocol({0: 2, 1000: 18})
    faults = simulated.random_faults(gradients, brain.mask, dropped=0.03, seed=2)
    scan = simulated.with_noise(simulated.with_faults(brain.scan(gradients, faults.poses), faults), 15)
    mask = scan.map_of(brain.mask.astype(np.uint8), "mask")
    return SimpleNamespace(scan=scan, faults=faults, still=brain.scan(gradients), mask=mask)
