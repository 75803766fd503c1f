"""A small raw BIDS study: heads that differ, with bias, motion, distortion, dummy volumes and known activity."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from scipy import ndimage

from napari_medgpu.compute import in_threads
from napari_medgpu.core.rotations import from_angles
from napari_medgpu.samples import head
from napari_medgpu.samples.grid import Grid, depth_in
from napari_medgpu.samples.task import block_response

TASK = "localiser"
CONTRAST = "faces - houses"
REGIONS = {"faces": (42.0, -52.0, -14.0), "houses": (-26.0, -44.0, -8.0)}
"""Where each condition is answered, in MNI mm."""
TR = 2.0
DUMMIES = 2
READOUT_SECONDS = 0.04
EPI_FIELDS = {"PhaseEncodingDirection": "j-", "TotalReadoutTime": READOUT_SECONDS, "B0FieldSource": "field"}

_RADII_MM = (13, 17, 13)
_CHANGE = 0.04
_T1_SIGNAL = np.array([200, 620, 900], np.float32)  # fluid, grey matter, white matter
_EPI_SIGNAL = np.array([1250, 950, 700], np.float32)
_BLOCK_SECONDS = 16.0
_BLOCK_EVERY = 26.0


@dataclass(frozen=True)
class Head:
    """One person's, on a grid that is finer than the runs'."""

    affine: np.ndarray
    t1: np.ndarray
    tissues: np.ndarray
    """(3, k, j, i): the shares of fluid, grey matter and white matter."""
    activity: Mapping[str, np.ndarray]
    """For each condition, the relative signal change in a long block."""
    origins: np.ndarray | None = None
    """(3, k, j, i): the x, y and z in the template from which each voxel was made."""

    @property
    def centre_mm(self) -> np.ndarray:
        return np.asarray(self.affine[:3] @ [*ndimage.center_of_mass(self.tissues.sum(axis=0))[::-1], 1])

    def at(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Its values at (3, n) points in mm."""
        to_voxels = np.linalg.inv(self.affine)[2::-1]
        return np.asarray(ndimage.map_coordinates(values, to_voxels[:, :3] @ points + to_voxels[:, 3:], order=1))


def write_study(
    folder: Path, *, subjects: int = 6, runs: int = 1, volumes: int = 64, t1_mm: float = 2.0, epi_mm: float = 4.0
) -> Path:
    """Write the dataset, and return its folder. The odd subjects are patients, who answer faces more strongly."""
    write_json(folder / "dataset_description.json", {"Name": "A generated study", "BIDSVersion": "1.10.0"})
    head.tissues()  # once, and not in each thread

    def write(number: int) -> str:
        random = np.random.default_rng(number)
        own = generated_head(random, t1_mm, gain=1.3 if number % 2 else 1.0)
        write_subject(folder, f"sub-{number:02}", own, random, runs=runs, volumes=volumes, voxel_mm=epi_mm)
        return f"sub-{number:02}\t{'patients' if number % 2 else 'controls'}\t{random.integers(20, 60)}"

    rows = ["participant_id\tgroup\tage", *in_threads(write, range(1, subjects + 1))]
    (folder / "participants.tsv").write_text("\n".join(rows) + "\n", "utf-8")
    return folder


def generated_head(random: np.random.Generator, voxel_mm: float, gain: float = 1.0) -> Head:
    """The template's brain, shrunk, turned and bent at random, within a skull and a scalp."""
    grid = Grid(_shape((176, 208, 172), voxel_mm), voxel_mm, head.CENTRE_MM)
    centre = np.array(head.CENTRE_MM)[:, None]
    matrix = _rotation(random.normal(0, 0.06, 3)) * random.uniform(1.04, 1.14, 3)
    bends = np.stack([_smooth_noise(random, grid.shape, 7) for _ in range(3)]).reshape(3, -1)
    points = matrix @ (_points(grid) - centre) + centre + 2.0 * bends
    template = Head(head.GRID.affine, np.empty(0), head.tissues(), {})
    tissues = np.stack([template.at(own, points).reshape(grid.shape) for own in template.tissues])
    distance = ndimage.distance_transform_edt(tissues.sum(axis=0) < 0.5, voxel_mm)
    t1 = np.einsum("t,t...->...", _T1_SIGNAL, tissues) + 800 * np.exp(-(((distance - 11) / 2.5) ** 2))
    activity = {
        name: _CHANGE * np.clip(depth_in(points, place, _RADII_MM) / 6, 0, 1).reshape(grid.shape).astype(np.float32)
        for name, place in REGIONS.items()
    }
    activity["faces"] *= gain
    return Head(grid.affine, t1, tissues, activity, points.reshape(3, *grid.shape))


def write_subject(
    folder: Path, subject: str, own: Head, random: np.random.Generator, *, runs: int, volumes: int, voxel_mm: float
) -> None:
    """Scan a head: a T1, a field map and the runs."""
    scanner = start_visit(folder, subject, own, random, voxel_mm)
    for run in range(1, runs + 1):
        onsets = np.arange(8.0, TR * volumes - _BLOCK_SECONDS, _BLOCK_EVERY)
        kinds = np.resize(np.roll(list(REGIONS), random.integers(2)), len(onsets))
        start = folder / subject / "func" / f"{subject}_task-{TASK}{f'_run-{run}' * (runs > 1)}"
        fields = {"TaskName": TASK, "RepetitionTime": TR, "SliceTiming": scanner.slice_times.tolist()}
        bold = scanner.run({name: onsets[kinds == name] for name in REGIONS}, volumes)
        write_image(Path(f"{start}_bold.nii.gz"), bold, scanner.affine, fields | EPI_FIELDS)
        rows = [f"{onset:g}\t{_BLOCK_SECONDS:g}\t{kind}\n" for onset, kind in zip(onsets, kinds, strict=True)]
        Path(f"{start}_events.tsv").write_text("".join(["onset\tduration\ttrial_type\n", *rows]), "utf-8")


def start_visit(folder: Path, subject: str, own: Head, random: np.random.Generator, voxel_mm: float) -> "Scanner":
    """Write a T1 and a field map. Between the T1 and the other scans, the head moves by a few mm."""
    shaded = own.t1 * np.exp(0.12 * _smooth_noise(random, own.t1.shape, 3))
    noisy = np.abs(shaded + 0.02 * own.t1.max() * random.standard_normal(shaded.shape, np.float32))
    write_image(folder / subject / "anat" / f"{subject}_T1w.nii.gz", noisy, own.affine, {})
    scanner = Scanner(own, voxel_mm, random)
    identifier = {"B0FieldIdentifier": "field"}
    start = folder / subject / "fmap" / subject
    write_image(Path(f"{start}_fieldmap.nii.gz"), scanner.field_hz, scanner.affine, identifier | {"Units": "Hz"})
    write_image(Path(f"{start}_magnitude.nii.gz"), scanner.undistorted(), scanner.affine, identifier)
    return scanner


class Scanner:
    """Takes echo-planar images of a head, with the phase direction j-."""

    def __init__(self, own: Head, voxel_mm: float, random: np.random.Generator) -> None:
        self._head = own
        self._random = random
        self._centre = own.centre_mm[:, None]
        grid = Grid(_shape((160, 208, 168), voxel_mm), voxel_mm, tuple(own.centre_mm))
        self.shape = grid.shape
        self.affine = grid.affine
        self._pose = np.r_[random.normal(0, 2, 3), random.normal(0, 0.03, 3)]
        slices = grid.shape[0]
        self.slice_times = (np.argsort(np.r_[0:slices:2, 1:slices:2]) * TR / slices).round(4)
        self._points = _points(grid)
        self.field_hz = self._field_at(self._points).reshape(grid.shape)
        self._sources = self._points.copy()
        mm_per_hz = -READOUT_SECONDS * voxel_mm
        for _ in range(12):  # each voxel shows the place that the field displaces onto it
            self._sources[1] = self._points[1] - mm_per_hz * self._field_at(self._sources)
        self._squeeze = np.gradient(self._sources[1].reshape(grid.shape), voxel_mm, axis=1)
        self._sigma = 0.35 * voxel_mm / np.linalg.norm(own.affine[:3, 0])
        self._signal = self.blurred(np.einsum("t,t...->...", _EPI_SIGNAL, own.tissues))
        self._shading = np.exp(0.1 * _smooth_noise(random, grid.shape, 3))

    def blurred(self, values: np.ndarray) -> np.ndarray:
        """To the size of its voxels."""
        return np.asarray(ndimage.gaussian_filter(values.astype(np.float32), self._sigma))

    def undistorted(self) -> np.ndarray:
        return self._head.at(self._signal, self._in_head(self._points, self._pose)).reshape(self.shape) * self._shading

    def image(self, values: np.ndarray, motion: np.ndarray | float = 0) -> np.ndarray:
        """Of values on the head's grid, without noise."""
        seen = self._head.at(values, self._in_head(self._sources, self._pose + motion)).reshape(self.shape)
        return np.asarray(seen * self._squeeze * self._shading)

    def direction_in_head(self, direction: np.ndarray, motion: np.ndarray) -> np.ndarray:
        return np.asarray(_rotation((self._pose + motion)[3:]).T @ direction)

    def run(self, onsets: Mapping[str, np.ndarray], volumes: int) -> np.ndarray:
        random = self._random
        times = TR * np.arange(volumes)[:, None] + self.slice_times
        time = np.linspace(0, 1, volumes)[:, None]
        # The head sinks, trembles with each breath, and once moves at a stroke.
        motion = time * random.normal(0, 1, 6) + random.normal(0, 0.03, (volumes, 6))
        motion += (time > random.uniform(0.2, 0.8)) * random.normal(0, 0.3, 6)
        motion *= np.repeat([1, np.pi / 180], 3)
        bold = np.stack([self.image(self._signal, own - motion.mean(axis=0)) for own in motion])
        for name, own in onsets.items():  # too faint for its own motion to matter
            change = self.image(self._signal * self.blurred(self._head.activity[name]))
            bold += block_response(times, own)[..., None, None] * change
        bold *= (1 - 0.02 * np.linspace(0, 1, volumes) ** 2)[:, None, None, None]
        bold[:DUMMIES] *= 1 + 0.3 * 0.3 ** np.arange(DUMMIES)[:, None, None, None]
        error = random.standard_normal(self.shape, np.float32)
        for volume in bold:
            error = 0.3 * error + 0.95 * random.standard_normal(self.shape, np.float32)
            np.abs(volume + 12 * error, out=volume)
        return bold

    def _field_at(self, points: np.ndarray) -> np.ndarray:
        """In Hz. It is highest above the sinuses, and low above the ears."""
        sources = (((0, 55, -28), 26, 50), ((52, -5, -38), 22, -28), ((-52, -5, -38), 22, -28))
        return np.asarray(
            sum(
                hz * np.exp(-((points - self._centre - np.array(place)[:, None]) ** 2).sum(axis=0) / (2 * width**2))
                for place, width, hz in sources
            )
        )

    def _in_head(self, points: np.ndarray, pose: np.ndarray) -> np.ndarray:
        return np.asarray(_rotation(pose[3:]).T @ (points - self._centre - pose[:3, None]) + self._centre)


def write_image(path: Path, values: np.ndarray, affine: np.ndarray, fields: Mapping[str, Any]) -> None:
    """As a converter would, with a sidecar and nothing of this package in its header."""
    write_json(path.with_name(path.name.replace(".nii.gz", ".json")), fields)
    stored = values.astype(np.float32) if "Units" in fields else np.rint(values).astype(np.int16)
    image = nibabel.Nifti1Image(stored.T, affine)
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm", "sec")
    if "RepetitionTime" in fields:
        image.header["pixdim"][4] = fields["RepetitionTime"]
    nibabel.save(image, path)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(dict(fields), indent=2) + "\n", "utf-8")


def _shape(extent_mm: tuple[int, int, int], voxel_mm: float) -> tuple[int, int, int]:
    depth, height, width = (round(length / voxel_mm) for length in extent_mm)
    return depth, height, width


def _points(grid: Grid) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*grid.position)).reshape(3, -1).astype(np.float64)


def _rotation(angles: np.ndarray) -> np.ndarray:
    return from_angles(np.degrees(angles))


def _smooth_noise(random: np.random.Generator, shape: tuple[int, ...], knots: int) -> np.ndarray:
    """With about so many independent values along each axis, and a standard deviation of 1."""
    z, y, x = (np.exp(-((np.linspace(0, knots - 1, length)[:, None] - np.arange(knots)) ** 2)) for length in shape)
    noise = np.einsum("abc,za,yb,xc->zyx", random.standard_normal((knots,) * 3), z, y, x, optimize=True)
    return np.asarray((noise - noise.mean()) / noise.std(), np.float32)
