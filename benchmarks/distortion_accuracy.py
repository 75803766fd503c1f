"""Prints the figures of docs/methods/distortion.md: python -m benchmarks.distortion_accuracy DATA/anatomy"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks.distortion import READOUT_TIME, planted_hz, scanned
from napari_medgpu.filters.brain_mask import brain_in


def mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    joint = np.histogram2d(*(values.clip(0, np.percentile(values, 99.5)) for values in (first, second)), 32)[0]
    joint /= joint.sum()
    apart = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    return float((joint[joint > 0] * np.log(joint[joint > 0] / apart[joint > 0])).sum())


def detail(image: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """The image relative to its surroundings, which takes away the coils' shading."""
    return image / np.maximum(ndimage.gaussian_filter(image, 6 / spacing_mm), 1e-6)


def real_pair(name: str, pair: list[mg.Volume], t1: Path | None, ways: dict[str, list[dict]], device: str) -> None:
    """Each image is corrected by a call of its own. All figures are within the brain of the first way's result."""
    images = {"uncorrected": [scan.data for scan in pair]}
    for way, options in ways.items():
        results = [mg.register.unwarp(scan, device=device, **own) for scan, own in zip(pair, options, strict=True)]
        images[way] = [result["corrected"].data for result in results]
    brain = brain_in(sum(images[next(iter(ways))]), pair[0])
    anatomy = None if t1 is None else mg.filters.resample(t1, pair[0], device=device).data
    flatten = partial(detail, spacing_mm=pair[0].spacing_mm)
    for way, both in images.items():
        text = f"{name}, {way}: correlation {np.corrcoef(both[0][brain], both[1][brain])[0, 1]:.3f}"
        if anatomy is not None:
            for label, prepared in ("as they are", np.asarray), ("flattened", flatten):
                shared = [mutual_information(prepared(image)[brain], prepared(anatomy)[brain]) for image in both]
                text += f"; mutual information with the T1, {label}, {shared[0]:.3f} and {shared[1]:.3f}"
        print(text)


def planted(tissues: mg.Volume, device: str) -> None:
    """A real brain's tissues in T2 contrast. The head turns by 1.5 degrees and shifts by 1.8 mm between the two."""
    order = 2 - np.abs(tissues.affine[2::-1, :3]).argmax(axis=1)
    classes = np.asarray(tissues.data, int).transpose(order)
    classes = np.pad(classes[ndimage.find_objects(np.sign(classes))[0]], [(4, 4), (12, 12), (4, 4)])
    head = np.array([0, 1000, 450, 300.0])[classes]
    hz = planted_hz(head.shape)
    turn = Rotation.from_rotvec([0.01, -0.015, 0.02]).as_matrix()
    centre = np.array(head.shape) / 2
    offset = centre - turn @ centre + [0.5, 0, -0.75]
    moved_head, moved_hz = (ndimage.affine_transform(values, turn, offset, mode="nearest") for values in (head, hz))
    affine = np.diag([2.0, 2, 2, 1])
    for noise in 10, 40:
        forward = scanned(head, hz * READOUT_TIME, affine, 1, noise)
        reverse = scanned(moved_head, -moved_hz * READOUT_TIME, affine, 2, noise)
        result = mg.register.unwarp(
            forward, reverse=reverse, phase_direction="j", readout_time=READOUT_TIME, device=device
        )
        error_mm = np.abs(result["field"].data - hz)[classes > 0] * READOUT_TIME * 2
        print(
            f"planted, shifts up to {np.abs(hz[classes > 0]).max() * READOUT_TIME * 2:.0f} mm, noise {noise}: "
            f"RMS error {np.sqrt(np.mean(error_mm**2)):.2f} mm, 99th percentile {np.percentile(error_mm, 99):.2f} mm"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    folder = arguments.folder
    session = folder / "bids_fieldmaps/sub-01"
    pair = [mg.load(session / f"fmap/sub-01_dir-{name}_epi.nii.gz") for name in ("AP", "PA")]
    ways = {"pair": [{"reverse": scan} for scan in pair[::-1]]}
    ways["field map"] = [{"fieldmap": session / "fmap/sub-01_phasediff.nii.gz"}] * 2
    real_pair("Siemens", pair, session / "anat/sub-01_T1w.nii.gz", ways, arguments.device)
    pair = [mg.load(folder / f"reversed/ge_{name}.nii.gz") for name in ("AP", "PA")]
    real_pair("GE", pair, None, {"pair": [{"reverse": scan} for scan in pair[::-1]]}, arguments.device)
    pair = [mg.load(folder / f"reversed/hcp_{name}.nii.gz") for name in ("LR", "RL")]
    given = [{"reverse": scan, "phase_direction": "i", "readout_time": READOUT_TIME} for scan in pair[::-1]]
    real_pair("Gradient echo", pair, folder / "reversed/hcp_t1.nii.gz", {"pair": given}, arguments.device)
    planted(mg.load(folder / "labelled/1000_tissues.nii.gz"), arguments.device)


if __name__ == "__main__":
    main()
