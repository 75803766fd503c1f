"""A diffusion scan: its preprocessing and place, and then a model's maps in the template's space."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import dmri, register
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import scripting
from napari_medgpu.pipeline.bids import label
from napari_medgpu.pipeline.study.report import pictures
from napari_medgpu.pipeline.study.stages.placing import EchoPlanar, doubt_about
from napari_medgpu.pipeline.study.stages.stage import Stage, Work

_SCAN = "desc-preproc_dwi"
_MASK = "desc-brain_mask"
_UNWEIGHTED = 50.0  # s/mm^2 above the lowest b-value
_NO_MEASURES = ("s0", "residual", "aic", "bic", "noise", "sigma")
_FIGURES = ("sigma", "largest_shift_mm", "mean_framewise_displacement_mm", "largest_framewise_displacement_mm")


@dataclass(frozen=True, eq=False)
class DiffusionPreprocessing(EchoPlanar):
    kind = "diffusion preprocessing"
    operators = ("register.unwarp", "dmri.preprocess", "register.align")

    def run(self, work: Work) -> None:
        work.warnings += self.notes
        scan = work.load(self.scan)
        options = self.field_options(work)
        result = work.call(dmri.preprocess, scan, **options)
        corrected = result["dwi"]
        distorted = _unweighted(scan, scan.name, most=1) if options else None
        self.place(work, _unweighted(corrected, scan.name), distorted, "dwiref")
        assert corrected.gradients is not None
        work.figures |= {"volumes": scan.n_frames, "highest_b": round(float(corrected.gradients.bvals.max()))}
        work.figures |= {name: value for name, value in result.summary.items() if name in _FIGURES or "slices" in name}
        work.save_scan(corrected, _SCAN)
        work.save_mask(result["mask"], _MASK)
        for name, table in result.tables.items():
            work.save(table, f"{name}.tsv")
        if "motion" in result.tables:
            motion = {name: values.to_numpy() for name, values in result.tables["motion"].items()}
            work.save(pictures.time_courses(motion, {}, 0, []), pictures.named("motion"))

    def transforms(self) -> list[Path]:
        """In the order in which they carry a map to the template."""
        if self.anatomy is None:
            return [self.path(f"from-dwiref_to-{self.space.label}_mode-image_xfm.h5")]
        return [self.path("from-dwiref_to-T1w_mode-image_xfm.txt"), self.anatomy.path(self.anatomy.to_template)]


@dataclass(frozen=True, eq=False)
class DiffusionFit(Stage):
    """The model is fitted to the scan as it lies, since a warp would turn each voxel's gradients differently."""

    preprocessing: DiffusionPreprocessing
    model: str
    check_registration: bool
    gradient_check: str

    kind = "diffusion fit"
    operators = ("dmri.fit", "register.apply")
    is_from_results = True

    @property
    def needs(self) -> list[Stage]:
        return [self.preprocessing]

    def after(self, rows: Mapping[str, Mapping[str, Any]]) -> Stage:
        super().after(rows)
        if self.check_registration and (doubt := doubt_about(self.preprocessing, rows)):
            raise MedGPUError(f"{self.preprocessing.name.prefix} is left out: {doubt}")
        return self

    def options(self) -> dict[str, Any]:
        return self.preprocessing.space.settings | {"model": Path(self.model).name, "gradients": self.gradient_check}

    def sources(self) -> list[Path]:
        earlier = self.preprocessing
        own_model = [Path(self.model)] if self.model.endswith(".py") else []
        return [earlier.path(f"{_SCAN}.nii.gz"), earlier.path(f"{_MASK}.nii.gz"), *earlier.transforms(), *own_model]

    def run(self, work: Work) -> None:
        space = self.preprocessing.space
        scan, mask = map(work.load, self.sources()[:2])
        fit = work.call(dmri.fit, scan, self.model, mask=mask, gradient_check=self.gradient_check)
        del scan
        transforms = [scripting.load(path) for path in self.preprocessing.transforms()]
        model = label(Path(self.model).stem)
        for name, item in fit.maps.items():
            if item.kind not in ("scalar", "fraction") or item.volume.ndim != 3 or name in _NO_MEASURES:
                continue
            carried = work.image(register.apply, item.volume, transforms, like=space.mask, interpolation="linear")
            inside = (space.mask.data > 0) & np.isfinite(carried.data)
            inside &= carried.data != 0 if carried.covered is None else carried.covered
            carried = carried.with_data(np.where(inside, carried.data, np.float32(0))).knowing(covered=inside)
            ending = f"space-{space.label}_model-{model}_param-{label(name)}_dwimap.nii.gz"
            work.save(carried, ending)
            if not work.maps:
                work.save(pictures.in_colour(replace(carried, name=name)), pictures.named("map"))
                work.figures["brain_covered"] = round(float(inside.sum() / np.count_nonzero(space.mask.data)), 3)
            work.maps[name] = {"effect": self.path(ending).name, "description": item.description}


def _unweighted(scan: Volume, name: str, most: int | None = None) -> Volume:
    """The mean of the volumes at the lowest b-value."""
    assert scan.gradients is not None
    bvals = scan.gradients.bvals
    numbers = np.flatnonzero(bvals <= bvals.min() + _UNWEIGHTED)[:most]
    mean = np.mean([np.asarray(scan.data[number], np.float32) for number in numbers], axis=0)
    return scan.map_of(np.nan_to_num(mean), name).knowing(frames="diffusion")
