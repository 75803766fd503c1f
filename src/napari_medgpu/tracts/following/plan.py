"""From the options of tracking to the kernels' rules, with each source's defaults."""

import math
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Backend
from napari_medgpu.core.grid import Grid
from napari_medgpu.errors import MedGPUError
from napari_medgpu.tracts.following.field import Field, Follower
from napari_medgpu.tracts.following.rules import ARCS, RULES, Stepping, arcs_within
from napari_medgpu.tracts.places import Region
from napari_medgpu.tracts.sources import Method, Source

_MOST_STEPS = 100_000
_POINTS_PER_VOXEL = 3  # that are kept of finer steps
_CHECKS_PER_VOXEL = 6
_MOST_CHECKS = 64
_GOLDEN = (math.sqrt(5) - 1) / 2
_NOWHERE = Region("nowhere", np.zeros((1, 1, 1), bool), np.eye(4))
_ROUNDING = 1e-4
_BETWEEN_PEAKS = 35  # degrees. Peaks are resolved no closer, so a line cannot change to one that crosses it


@dataclass(frozen=True)
class Plan:
    """Lengths are in mm, and the angle is in degrees."""

    stepping: Stepping
    algorithm: str
    step: float
    angle: float
    cutoff: float
    min_length: float
    max_length: float

    @classmethod
    def of(cls, source: Source, method: Method, **given: float | None) -> "Plan":
        """The defaults are tckgen's and, for samples, probtrackx's."""
        voxel_mm = _voxel_mm(source)
        usual = {"step": voxel_mm / 10, "angle": 60, "min_length": 5 * voxel_mm, "max_length": 100 * voxel_mm}
        if source.kind == "samples":
            stepping = Stepping.ALONG_AXES
            algorithm = "probabilistic, from samples"
            step = min(0.5, voxel_mm / 2)
            usual = {"step": step, "angle": math.degrees(math.acos(0.2)), "min_length": 0, "max_length": 2000 * step}
        elif source.kind == "axes":
            stepping = Stepping.ALONG_AXES
            algorithm = "deterministic, along directions"
            usual |= {"angle": _BETWEEN_PEAKS} if source.values.shape[2] > 1 else {}
        elif method == "deterministic":
            stepping = Stepping.TO_PEAKS
            algorithm = "deterministic, along FOD peaks"
        else:
            stepping = Stepping.ALONG_ARCS
            algorithm = "probabilistic, iFOD2"
            usual |= {"step": voxel_mm / 2, "angle": 45}
        if source.kind != "samples":  # in small voxels, 100 do not span the brain
            extent_mm = np.max(np.multiply(source.image.grid_shape, source.image.spacing_mm))
            usual["max_length"] = max(usual["max_length"], float(extent_mm))
        values = {name: float(f"{own:.6g}") for name, own in (usual | {"cutoff": source.cutoff}).items()}
        plan = cls(stepping, algorithm, **values | {name: own for name, own in given.items() if own is not None})
        if plan.min_length > plan.max_length:
            raise MedGPUError(
                f"min_length is {plan.min_length:g} mm, which is above max_length, {plan.max_length:g} mm. Change one."
            )
        if not 1 <= plan.max_length / plan.step <= _MOST_STEPS:
            raise MedGPUError(
                f"A max_length of {plan.max_length:g} mm must hold 1 to {_MOST_STEPS:,} steps of {plan.step:g} mm. "
                "Change one."
            )
        return plan

    def follower(
        self, backend: Backend, field: Field, seeds: Region, mask: Region, stop: Region | None, seed: int
    ) -> Follower:
        source = field.source
        places = _places(seeds, mask, source)
        arcs = np.zeros((ARCS, 0), np.float32)
        if self.stepping == Stepping.ALONG_ARCS:
            arcs = arcs_within(math.radians(self.angle), self.step, field.degree)
        most_steps = int(self.max_length / self.step + _ROUNDING)
        stride = max(1, int(_voxel_mm(source) / _POINTS_PER_VOXEL / self.step + _ROUNDING))
        detail_mm = min(region.detail_mm for region in (mask, stop) if region)
        place_stride = next(n for n in range(round(_GOLDEN * len(places)), 2**40) if math.gcd(n, len(places)) == 1)
        rules = np.zeros(1, RULES)
        for name, value in {
            "seed": seed,
            "places": len(places),
            "place_stride": place_stride,  # every place gets a seed before any gets another, and neighbours far apart
            "place_offset": np.random.default_rng(seed).integers(len(places)),
            "step": self.step,
            "cosine": math.cos(math.radians(self.angle)),
            "cutoff": self.cutoff,
            "min_length": self.min_length,
            "most_steps": most_steps,
            "stride": stride,
            "checks": np.clip(math.ceil(_CHECKS_PER_VOXEL * self.step / detail_mm - _ROUNDING), 1, _MOST_CHECKS),
            "reach": most_steps // stride + 1,
            "samples": 1 if source.kind == "fod" else source.values.shape[1],
            "sticks": 1 if source.kind == "fod" else source.values.shape[2],
            "probes": len(arcs) - ARCS,
            "has_spheres": seeds.spheres is not None,
        }.items():
            rules[name] = value
        cell = seeds.affine[:3, :3].astype(np.float32)
        arrays = arcs, *mask.arrays, *(stop or _NOWHERE).arrays, places, cell
        return Follower(backend, field, self.stepping, rules, tuple(map(backend.upload, arrays)))


def _voxel_mm(source: Source) -> float:
    return float(np.cbrt(source.image.voxel_mm3))


def _places(seeds: Region, mask: Region, source: Source) -> np.ndarray:
    """The x, y, z and radius of each sphere or voxel. Refuses seeds from which no line can start."""
    centres = seeds.centres()
    name = source.image.name
    for tried in (centres[:: 1 + len(centres) // 1000], centres):  # a glance acquits nearly all
        is_in_scan = Grid.of(source.image).contains(tried)
        if (is_in_scan & mask.holds(tried)).any():
            break
    else:
        if not is_in_scan.any():
            raise MedGPUError(f"The seeds, {seeds.name}, lie outside {name}. Check that they are in its space.")
        if not seeds.holds(mask.centres()).any():  # a voxel of the seeds may be larger than the mask
            raise MedGPUError(f"The seeds, {seeds.name}, lie outside the mask of {mask.name}. Move them into it.")
    places = np.column_stack([centres, np.zeros(len(centres))]) if seeds.spheres is None else seeds.spheres
    return places.astype(np.float32)
