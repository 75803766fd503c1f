"""A small diffusion scan, and a b = 0 image that is distorted the other way."""

import json
import runpy
from pathlib import Path

import numpy as np

import napari_medgpu as mg


def write_inputs():
    simulated = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "simulated_dwi.py"))
    brain = simulated["Brain"]((20, 30, 26), 6.0)
    clean = brain.scan(simulated["protocol"]({0: 1, 1000: 12}))
    still = simulated["random_faults"](clean.gradients, brain.mask, motion=0, eddy=0, dropped=0)
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in clean.grid_shape))
    shifts = np.exp(-(z**2 + y**2 + x**2) / 0.3)
    for name, direction, sign in ("dwi_AP", "j-", -1), ("b0_PA", "j", 1):
        scan = simulated["with_noise"](simulated["with_faults"](clean, still, sign * shifts), 15)
        mg.save(scan if sign < 0 else mg.Volume(scan.data[0], scan.affine), f"{name}.nii.gz")
        Path(f"{name}.json").write_text(json.dumps({"PhaseEncodingDirection": direction, "TotalReadoutTime": 0.04}))
