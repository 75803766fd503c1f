"""Prints the figures of docs/methods/transforms.md: python -m benchmarks.transforms_accuracy DATA/anatomy"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

import napari_medgpu as mg
from benchmarks.timing import peer

LPS = np.array([-1, -1, 1])


def in_brain(image: mg.Volume) -> np.ndarray:
    """A point somewhere within each voxel that is not 0."""
    index = np.argwhere(image.data)[:, ::-1]
    return apply_affine(image.affine, index + np.random.default_rng(0).uniform(-0.5, 0.5, index.shape))


def apart(a: np.ndarray, b: np.ndarray) -> str:
    distances = np.linalg.norm(a - b, axis=1)
    return f"99% within {np.quantile(distances, 0.99):.2g} mm, all within {distances.max():.2g} mm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", nargs="+", default=["1000:1001", "1002:1003", "1004:1005", "1000:1128"])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    ants = peer("ants")
    for pair in options.pairs:
        fixed, moving = (mg.load(options.folder / f"labelled/{name}_t1.nii.gz") for name in pair.split(":"))
        transform = mg.register.align(moving, fixed, model="deformable", device=options.device).transform
        with tempfile.TemporaryDirectory() as scratch:
            path = f"{scratch}/transform.h5"
            mg.save(transform, path)
            points = in_brain(fixed)
            for name, own in ("new", transform), ("reloaded", mg.load(path)):
                print(pair, name, "there and back:", apart(own.inverse.points(own.points(points)), points))
            voxels = apply_affine(moving.affine, np.argwhere(moving.data)[:, ::-1])
            for name, own, where in (
                ("forward", transform, points),
                ("inverse", transform.inverse, in_brain(moving)),
                ("inverse at voxels", transform.inverse, voxels),
            ):
                if ants is not None:
                    mg.save(own, path)
                    table = pd.DataFrame(where[::20] * LPS, columns=list("xyz"))
                    theirs = ants.apply_transforms_to_points(3, table, [path], [False]).to_numpy() * LPS
                    print(pair, name, "against ANTs:", apart(own.points(where[::20]), theirs))


if __name__ == "__main__":
    main()
