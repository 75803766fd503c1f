"""One tiny generated study, which is analysed once in a process and copied for each test that changes it."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import napari_medgpu as mg
from napari_medgpu.samples.study import CONTRAST, write_study

SUBJECTS = ("01", "02", "03")


@dataclass(frozen=True)
class Tiny:
    bids: Path
    output: Path
    template: Path

    @property
    def options(self):
        return {"contrast": CONTRAST, "template": str(self.template), "resolution": 6, "device": "cpu"}

    def run(self, **options):
        return mg.study(self.bids, self.output, **self.options | options)

    def copy(self, folder):
        """As if both folders had been moved: the records no longer name the first's files."""
        shutil.copytree(self.bids, folder / "bids")
        for record in shutil.copytree(self.output, folder / "out").rglob("*_provenance.json"):
            record.write_text(record.read_text().replace(self.bids.parent.name, "gone"))
        return Tiny(folder / "bids", folder / "out", self.template)

    def only(self, pattern):
        (path,) = self.output.glob(pattern)
        return path


@cache
def analysed(base):
    """The dataset with its results, and the study. `base` is pytest's folder for the session."""
    folder = base / "tiny study"
    tiny = Tiny(folder / "bids", folder / "out", folder / "coarse.nii.gz")
    write_study(tiny.bids, subjects=len(SUBJECTS), volumes=60, t1_mm=3.5, epi_mm=5.5)
    mg.save(mg.filters.resample(mg.anatomy.template(), 4, device="cpu"), tiny.template)
    return tiny, tiny.run()
