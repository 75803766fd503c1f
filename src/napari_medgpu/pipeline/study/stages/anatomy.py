"""A T1-weighted scan: its brain, bias field and tissues, and its way to the template."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import anatomy, cluster, register
from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline.study.report import pictures
from napari_medgpu.pipeline.study.space import Space
from napari_medgpu.pipeline.study.stages.stage import Stage, Work

BRAIN = "desc-preproc_T1w"
TISSUES = "dseg.nii.gz"
_TISSUE_NAMES = {1: "Cerebrospinal fluid", 2: "Grey matter", 3: "White matter"}


@dataclass(frozen=True, eq=False)
class Anatomy(Stage):
    space: Space
    registration: str

    kind = "anatomy"
    operators = ("anatomy.brain_mask", "anatomy.correct_bias", "cluster.tissues", "register.align")

    @property
    def to_template(self) -> str:
        return f"from-T1w_to-{self.space.label}_mode-image_xfm.h5"

    @property
    def in_template(self) -> str:
        return f"space-{self.space.label}_{BRAIN}"

    def options(self) -> dict[str, Any]:
        return {"template": self.space.settings["template"], "registration": self.registration}

    def sources(self) -> list[Path]:
        return [self.scan, *self.space.files]

    def results(self) -> list[Path]:
        """What the later stages read."""
        return [self.path(ending) for ending in (f"{BRAIN}.nii.gz", TISSUES, self.to_template)]

    def run(self, work: Work) -> None:
        import pandas

        head = work.load(self.scan)
        if head.n_frames > 1:
            raise MedGPUError(f"{head.name} has {head.n_frames} volumes, but a T1-weighted scan has one. Check it.")
        head = head.with_data(head.data[0], tr=None) if head.ndim == 4 else head
        found = work.call(anatomy.brain_mask, head)
        mask = found["mask"]
        head = replace(work.image(anatomy.correct_bias, head, mask=mask), name=head.name)
        brain = head.with_data(np.where(mask.data > 0, head.data, np.float32(0))).after("masked", "anatomy.brain_mask")
        tissues = work.call(cluster.tissues, brain, mask=mask)["labels"]
        aligned = work.call(register.align, brain, self.space.brain, model=self.registration, extract_brain="no")
        work.figures |= {"brain_ml": found.summary["volume_ml"], "template_quality": aligned.summary["quality"]}
        if "correlation" in aligned.summary:
            work.figures["template_correlation"] = aligned.summary["correlation"]

        work.save_scan(brain, BRAIN)
        work.save_mask(mask, "desc-brain_mask")
        work.save(tissues, TISSUES)
        work.save(pandas.DataFrame({"index": list(_TISSUE_NAMES), "name": list(_TISSUE_NAMES.values())}), "dseg.tsv")
        work.save_scan(aligned["aligned"], self.in_template)
        work.save(aligned.transform, self.to_template)
        work.save(pictures.outlined(pictures.without_face(head, mask), mask), pictures.named("mask"))
        work.save(pictures.with_edges(aligned["aligned"], self.space.brain), pictures.named("template"))
