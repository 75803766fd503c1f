"""A textured head, distorted both ways along its second axis."""

import json
from pathlib import Path

import numpy as np
from scipy import ndimage

import napari_medgpu as mg

SHAPE = (20, 32, 26)
AFFINE = np.diag([-5.0, 5, 5, 1])


def write_inputs():
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in SHAPE))
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 1.3)
    head = ndimage.gaussian_filter(np.where(texture > 0, 900.0, 400) * (z**2 + y**2 + x**2 < 0.7), 0.7)
    mg.save(mg.Volume(head, AFFINE), "T1w.nii.gz")
    shifts = 1.5 * np.exp(-(z**2 + y**2 + x**2) / 0.3)
    for name, direction, sign in ("dwi_AP", "j-", -1), ("b0_AP", "j-", -1), ("b0_PA", "j", 1):
        places = np.indices(SHAPE, float)
        places[1] -= sign * shifts
        values = ndimage.map_coordinates(head, places, order=1) * np.gradient(places[1], axis=1)
        mg.save(mg.Volume(values, AFFINE), f"{name}.nii.gz")
        Path(f"{name}.json").write_text(json.dumps({"PhaseEncodingDirection": direction, "TotalReadoutTime": 0.04}))
