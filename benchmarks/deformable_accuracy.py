"""Prints the figures of docs/methods/deformable.md: python -m benchmarks.deformable_accuracy DATA/anatomy"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.samples import heart as phantom

PAIRS = {
    "reference": ["1000:1001", "1002:1003", "1004:1005", "1000:1128"],
    "others": ["1001:1004", "1005:1002", "1128:1003", "1119:1000"],
    "1mm": ["1000_1mm:1001_1mm"],
}
LEAST_LABEL_MM3 = 100


def mean_dice(fixed: mg.Volume, moving: mg.Volume, carried: np.ndarray) -> float:
    """Over the labels that have at least 100 mm3 in both brains."""
    parts = (fixed.data, moving.data, carried, carried[fixed.data == carried])
    ours, theirs, moved, both = (np.bincount(part.ravel().astype(int), minlength=256)[1:] for part in parts)
    counts = np.minimum(ours, theirs) * fixed.voxel_mm3 >= LEAST_LABEL_MM3
    return float(np.mean(2 * both[counts] / (ours + moved)[counts]))


def pair(folder: Path, names: str, device: str) -> dict[str, float]:
    fixed, moving = (mg.load(folder / f"{name}_t1.nii.gz") for name in names.split(":"))
    fixed_labels, moving_labels = (mg.load(folder / f"{name}_labels.nii.gz") for name in names.split(":"))
    start = time.process_time()
    result = mg.register.align(moving, fixed, model="deformable", device=device)
    cpu_seconds = time.process_time() - start

    transform = result.transform
    voxels = np.moveaxis(np.indices(fixed.shape, np.float32)[::-1], 0, -1)
    points = voxels @ fixed.affine[:3, :3].T + fixed.affine[:3, 3]
    matches = transform.points(points)
    places = (matches - moving.affine[:3, 3]) @ np.linalg.inv(moving.affine[:3, :3]).T
    carried = ndimage.map_coordinates(moving_labels.data, np.moveaxis(places, -1, 0)[::-1], order=0)
    brain = fixed_labels.data > 0
    slopes = np.stack([np.gradient(matches, axis=axis)[brain] for axis in (2, 1, 0)], axis=-1)
    jacobian = np.linalg.det(slopes) / np.linalg.det(transform.matrix @ fixed.affine)
    misses = np.linalg.norm(transform.inverse.points(matches[brain]) - points[brain], axis=1) / fixed.spacing_mm.min()
    return {
        "dice": mean_dice(fixed_labels, moving_labels, carried),
        "least_jacobian": jacobian.min(),
        "sd_log_jacobian": np.log(jacobian).std(),
        "inverse_99_voxels": np.percentile(misses, 99),
        "inverse_worst_voxels": misses.max(),
        "stored_inverse_99_voxels": result.summary["inverse_error_voxels"],
        "cpu_seconds": cpu_seconds,
    }


def heart(series: mg.Volume, cavity: np.ndarray, full: int, empty: int, device: str) -> dict[str, float]:
    """Follow the cavity from the frame in which it is full to that in which it is emptiest."""
    result = mg.register.follow(series, cavity[full], frame=full, device=device)
    found = result["labels"].data[empty] > 0
    return {
        "dice": 2 * (found & cavity[empty]).sum() / (found.sum() + cavity[empty].sum()),
        "ejection_fraction": result.tables["ejection"].ejection_fraction_percent[0],
        "between_those_frames": 100 * (1 - found.sum() / cavity[full].sum()),
        "reference": 100 * (1 - cavity[empty].sum() / cavity[full].sum()),
    }


def phantom_cavity() -> np.ndarray:
    """The sample heart's left ventricle in each frame, with its papillary muscles."""
    x, y, z = phantom._GRID.position
    contraction = np.cos(np.pi * np.arange(16) / 16).reshape(-1, 1, 1, 1) ** 2
    across = (0.8 * x + 0.6 * (y - 16) + 13) / (19 * (1 - 0.32 * contraction))
    along = (-0.6 * x + 0.8 * (y - 16) - 1) / (33 * (1 - 0.2 * contraction))
    return across**2 + along**2 + (z / (23 * (1 - 0.32 * contraction))) ** 2 < 1


def show(name: str, figures: dict[str, float]) -> None:
    print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*PAIRS, "heart"], default=[*PAIRS, "heart"])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    for group in (group for group in PAIRS if group in options.only):
        rows = [pair(options.data / "labelled", names, options.device) for names in PAIRS[group]]
        for names, row in zip(PAIRS[group], rows, strict=True):
            show(names, row)
        show(f"mean of {group}", {key: float(np.mean([row[key] for row in rows])) for key in rows[0]})
    if "heart" in options.only:
        series = mg.load(options.data / "heart/cine.nii.gz")
        cavity = mg.load(options.data / "heart/cine_labels.nii.gz").data == 1
        show("cine", heart(series, cavity, 18, 7, options.device))
        for sigma in (0.03, 0.12):
            series = phantom.beating_heart(sigma=sigma).noisy
            show(f"phantom, noise {sigma}", heart(series, phantom_cavity(), 8, 0, options.device))


if __name__ == "__main__":
    main()
