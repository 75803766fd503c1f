"""Where an echo-planar scan lies: its distortion, its place on the T1, and so its way to the template."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import anatomy, register
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.io import scripting
from napari_medgpu.pipeline.study.dataset.scans import FieldSource
from napari_medgpu.pipeline.study.report import pictures
from napari_medgpu.pipeline.study.space import Space
from napari_medgpu.pipeline.study.stages.anatomy import BRAIN, TISSUES, Anatomy
from napari_medgpu.pipeline.study.stages.stage import Stage, Work
from napari_medgpu.register.linear.fit import GOOD_QUALITY

WHITE = 3


@dataclass(frozen=True)
class Placed:
    transform: Transform
    """From the scan without its distortion to the template."""
    tissues: Volume
    """On the grid of the results."""


@dataclass(frozen=True, eq=False)
class EchoPlanar(Stage):
    """The preprocessing of an fMRI run or a diffusion scan."""

    space: Space
    registration: str
    anatomy: Anatomy | None
    distortion: FieldSource | None
    notes: tuple[str, ...]

    @property
    def needs(self) -> list[Stage]:
        return [self.anatomy] if self.anatomy else []

    def options(self) -> dict[str, Any]:
        return self.space.settings | {
            "registration": self.registration,
            "distortion": self.distortion and self.distortion.kind,
            "notes": self.notes,
        }

    def sources(self) -> list[Path]:
        of_anatomy = self.anatomy.results() if self.anatomy else []
        return [self.scan, *(self.distortion.files if self.distortion else ()), *of_anatomy, *self.space.files]

    def field_options(self, work: Work) -> dict[str, Any]:
        """What `register.unwarp` and `dmri.preprocess` take for the distortion."""
        work.figures["distortion"] = self.distortion.kind if self.distortion else "not corrected"
        if self.distortion is None:
            return {}
        first, *others = map(work.load, self.distortion.files)
        if self.distortion.kind == "reversed image":
            return {"reverse": first}
        if self.distortion.kind == "field map":
            return {"fieldmap": first, "magnitude": next(iter(others), None)}
        # The pair may differ from the scan in contrast, grid and place, so it gives a field map.
        pair = work.call(register.unwarp, first, reverse=others[0])
        corrected = pair["corrected"]
        magnitude = corrected.map_of(corrected.data[0], first.name) if corrected.ndim == 4 else corrected
        return {"fieldmap": pair["field"], "magnitude": magnitude}

    def place(self, work: Work, reference: Volume, distorted: Volume | None, name: str) -> Placed:
        """Register the `reference`, which BIDS calls `name`, and draw the checks. `distorted` is it as acquired."""
        if self.anatomy is None:
            return self._place_on_template(work, reference, distorted, name)
        brain = work.load(self.anatomy.path(f"{BRAIN}.nii.gz"))
        tissues = work.load(self.anatomy.path(TISSUES))
        to_template = scripting.load(self.anatomy.path(self.anatomy.to_template))
        on_t1 = work.call(register.align, reference, brain, model="rigid")
        work.figures |= {"registered_to": "T1w", "epi_quality": on_t1.summary["quality"]}
        if "boundary_cost" in on_t1.summary:
            work.figures["boundary_cost"] = on_t1.summary["boundary_cost"]
        work.save(on_t1.transform, f"from-{name}_to-T1w_mode-image_xfm.txt")

        def on_anatomy(image: Volume) -> Volume:
            moved = replace(image, affine=np.linalg.solve(on_t1.transform.matrix, image.affine))
            return pictures.without_face(moved, brain)

        white = tissues.map_of((tissues.data == WHITE).astype(np.uint8), "white matter")
        work.save(pictures.outlined(on_anatomy(reference), white), pictures.named("anatomy"))
        if distorted is not None:
            for word, image in ("distorted", distorted), ("corrected", reference):
                work.save(pictures.outlined(on_anatomy(image), white, in_row=True), pictures.named(word))
        tissues = work.image(register.apply, tissues, to_template, like=self.space.mask, interpolation="nearest")
        return Placed(on_t1.transform @ to_template, tissues)

    def _place_on_template(self, work: Work, reference: Volume, distorted: Volume | None, name: str) -> Placed:
        work.warnings.append(
            f"{self.name.subject} has no T1-weighted scan, so {reference.name} was registered straight to the "
            "template, which is less exact."
        )
        mask = work.image(anatomy.brain_mask, reference)
        aligned = work.call(register.align, reference, self.space.brain, model=self.registration, moving_mask=mask)
        work.figures |= {"registered_to": "template", "epi_quality": aligned.summary["quality"]}
        work.save(aligned.transform, f"from-{name}_to-{self.space.label}_mode-image_xfm.h5")
        work.save(pictures.outlined(pictures.without_face(reference, mask), mask), pictures.named("mask"))
        shown = pictures.without_face(aligned["aligned"], self.space.mask)
        work.save(pictures.with_edges(shown, self.space.brain), pictures.named("template"))
        if distorted is not None:
            for word, image in ("distorted", distorted), ("corrected", reference):
                picture = pictures.outlined(pictures.without_face(image, mask), mask, in_row=True)
                work.save(picture, pictures.named(word))
        return Placed(aligned.transform, self.space.tissues())


def doubt_about(stage: Stage, rows: Any) -> str:
    """Why the registration of a scan that has been preprocessed cannot be trusted, or an empty string."""
    own = rows[stage.key]
    qualities = {f"its match with the {own.get('registered_to')}": own.get("epi_quality", 1)}
    for earlier in stage.needs:
        qualities["its T1's match with the template"] = rows[earlier.key]["template_quality"]
    for what, quality in qualities.items():
        if quality < GOOD_QUALITY:
            return f"{what} is weak (quality {quality:.2f}). If the report shows it right, turn off check_registration."
    return ""
