"""Prints the figures of docs/methods/anatomy.md: python -m benchmarks.anatomy_accuracy DATA [PART...]

DATA holds the real scans that the tests use. The comparison with N4 needs antspyx.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks.timing import peer

# Fluid, grey matter, white matter, bone, scalp, air, and the standard deviation of the noise.
CONTRASTS = {
    "T2": (1000, 480, 340, 60, 600, 0, 25),
    "FLAIR": (80, 620, 500, 50, 600, 0, 25),
    "CT": (8, 38, 28, 1000, -20, -1000, 4),
    "MP2RAGE": (400, 1800, 3100, np.nan, 3300, np.nan, 100),
}
HEADS = ("oasis1000", "oasis1001", "mrtrix")
OTHER_CONTRASTS = ("contrasts/chris_pd", "contrasts/demo_t2", "contrasts/demo_epi", "contrasts/demo_t1_neck")
RUNS = (
    "fmri/task_av/bold",
    "anatomy/motion/bold",
    "anatomy/bids_task/sub-02/func/sub-02_task-oneback_bold",
    "dmri/wholebrain/2axis",
    "tracts/ap_pa/ap",
)
TRIALS = 6


def dice(a: np.ndarray, b: np.ndarray) -> float:
    return float(2 * (a & b).sum() / (a.sum() + b.sum()))


def mask_of(image: mg.Volume) -> np.ndarray:
    """Empty if the image is refused."""
    try:
        return np.asarray(mg.anatomy.brain_mask(image, method="template").data > 0)
    except mg.MedGPUError:
        return np.zeros(image.grid_shape, bool)


def masks(data: Path) -> Iterator[str]:
    for name in HEADS:
        head = mg.load(data / f"heads/{name}_t1.nii.gz")
        truth = head.mask_from(mg.load(data / f"heads/{name}_mask.nii.gz"))
        yield f"{name}: Dice {dice(mask_of(head), truth):.3f}"
    for name in ("mrtrix", "ecog"):
        head = mg.load(data / f"heads/{name}_t1.nii.gz")
        labels = mg.filters.resample(mg.load(data / f"heads/{name}_aparc_aseg.nii.gz"), head, interpolation="nearest")
        yield f"{name}: holds {mask_of(head)[labels.data > 0].mean():.1%} of FreeSurfer's labels"


def misplaced(data: Path) -> Iterator[str]:
    """The head is turned by 40 degrees within its grid, so that neither header nor slices give the pose away."""
    random = np.random.default_rng(0)
    for name in (
        *(f"heads/{head}_t1" for head in HEADS[1:]),
        "bids_fieldmaps/sub-01/anat/sub-01_T1w",
        *OTHER_CONTRASTS,
    ):
        head = mg.load(data / f"{name}.nii.gz")
        found = mask_of(head).astype(np.uint8)
        scores = []
        for _ in range(TRIALS):
            axis = random.normal(size=3)
            motion = np.eye(4)
            motion[:3, :3] = Rotation.from_rotvec(40 * axis / np.linalg.norm(axis), degrees=True).as_matrix()
            turned = motion @ head.affine
            affine = np.diag([2.5, 2.5, 2.5, 1])
            affine[:3, 3] = turned[:3] @ [*(np.array(head.shape[::-1]) / 2), 1] - 140
            grid = mg.Volume(np.zeros((112, 112, 112), np.uint8), affine)
            truth = mg.filters.resample(mg.Volume(found, turned), grid, interpolation="nearest").data > 0
            scores.append(dice(mask_of(mg.filters.resample(mg.Volume(head.data, turned), grid)), truth))
        yield f"{name}: Dice with the unturned mask {np.sort(scores).round(2).tolist()}"


def simulated(data: Path) -> Iterator[str]:
    """Real brains' tissues in other contrasts, within an invented skull; and real heads made harder."""
    random = np.random.default_rng(0)
    for subject in ("1002", "1128"):
        tissues = mg.load(data / f"labelled/{subject}_tissues.nii.gz")
        classes = np.pad(tissues.data, 10).astype(int)
        truth = ndimage.binary_fill_holes(ndimage.binary_closing(classes > 0, iterations=2))
        distance_mm = ndimage.distance_transform_edt(~truth, tissues.spacing_mm)
        classes = np.where(classes > 0, classes - 1, np.array([0, 3, 4, 5])[np.digitize(distance_mm, [2.1, 8.1, 14.1])])
        for contrast, (*levels, sigma) in CONTRASTS.items():
            values = random.normal(np.array(levels)[classes], sigma)
            values = np.where(np.isnan(values), random.uniform(0, 4095, values.shape), values)
            yield f"{subject} as {contrast}: Dice {dice(mask_of(mg.Volume(values, tissues.affine)), truth):.3f}"
    head = mg.load(data / "heads/oasis1001_t1.nii.gz")
    truth = head.mask_from(mg.load(data / "heads/oasis1001_mask.nii.gz"))
    small = mg.Volume(head.data, head.affine @ np.diag([0.78, 0.78, 0.78, 1]))
    yield f"a head of 78% the size: Dice {dice(mask_of(small), truth):.3f}"
    offsets = np.indices(truth.shape).T - np.argwhere(truth).mean(axis=0) - (5, 0, 25)
    lesion = truth & (np.linalg.norm(offsets, axis=-1).T < 15)
    found = mask_of(head.with_data(np.where(lesion, 0.3 * np.median(head.data[truth]), head.data)))
    size_ml = lesion.sum() * head.voxel_mm3 / 1000
    yield f"a dark lesion of {size_ml:.0f} ml: Dice {dice(found, truth):.3f}, holds {found[lesion].mean():.0%}"


def runs(data: Path) -> Iterator[str]:
    """The template's mask beside that by brightness, which the fMRI operators use."""
    for name in RUNS:
        run = mg.load(data.parent / f"{name}.nii.gz")
        ours, bright = (mg.anatomy.brain_mask(run, method=method).data > 0 for method in ("template", "brightness"))
        yield f"{name}: Dice {dice(ours, bright):.3f}, and {ours.sum() / bright.sum():.2f} times the size"


def planted_field(inside: np.ndarray, seed: int) -> np.ndarray:
    """Three plane waves of 150 to 300 mm on 2 mm voxels, which reach from 0.7 to 1.3 in the brain."""
    random = np.random.default_rng(seed)
    waves = random.normal(size=(3, 3))
    waves *= 2 * np.pi * 2 / random.uniform(150, 300, (3, 1)) / np.linalg.norm(waves, axis=1, keepdims=True)
    field = np.sin(np.indices(inside.shape).T @ waves.T + random.uniform(0, 2 * np.pi, 3)).sum(axis=-1).T
    return np.asarray(0.7 + 0.6 * ((field - field[inside].min()) / np.ptp(field[inside])).clip(-0.5, 1.5))


def bias(data: Path) -> Iterator[str]:
    """The coefficient of variation in the inner white matter, and the contrast of grey to white, in percent."""
    ants = peer("ants")
    for seed, subject in enumerate(("1000", "1002", "1004", "1005", "1128")):
        brain = mg.load(data / f"labelled/{subject}_t1.nii.gz")
        tissues = mg.load(data / f"labelled/{subject}_tissues.nii.gz").data
        white = ndimage.binary_erosion(tissues == 3)
        inside = brain.data > 0
        shaded = (brain.data * planted_field(inside, seed)).astype(np.float32)
        jobs = {
            "original": lambda brain=brain: brain.data,
            "shaded": lambda shaded=shaded: shaded,
            "ours": lambda brain=brain, shaded=shaded: mg.anatomy.correct_bias(brain.with_data(shaded)).data,
        }
        if ants is not None:
            image, mask = (ants.from_numpy(values.astype(np.float32), spacing=(2, 2, 2)) for values in (shaded, inside))
            for name, options in {"N4": {}, "N4 at 4 mm": {"shrink_factor": 2}}.items():
                jobs[name] = lambda i=image, m=mask, o=options: ants.n4_bias_field_correction(i, m, **o).numpy()
        cells = []
        for name, job in jobs.items():
            start = time.process_time()
            values = job()
            seconds = time.process_time() - start
            spread = 100 * values[white].std() / values[white].mean()
            contrast = 100 * (1 - values[tissues == 2].mean() / values[white].mean())
            cells.append(f"{name} {spread:.2f} ({contrast:.0f}, {seconds:.1f} s)")
        yield f"{subject}: {'; '.join(cells)}"


if __name__ == "__main__":
    for part in (masks, misplaced, simulated, runs, bias):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            for line in part(Path(sys.argv[1]) / "anatomy"):
                print(line, flush=True)
