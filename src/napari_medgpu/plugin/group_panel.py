"""The group test's panel."""

from collections.abc import Sequence

from napari.components import ViewerModel

import napari_medgpu as mg
from napari_medgpu.fmri.analysis import Design
from napari_medgpu.fmri.design import build_design
from napari_medgpu.plugin.design_picture import DesignPicture
from napari_medgpu.plugin.design_preview import Build, DesignPreview
from napari_medgpu.plugin.fields import Amount, Choice, Count, Lines, Mask, Seed, Switch, Text
from napari_medgpu.plugin.inference_panel import InferencePanel, cluster_options, inference_kinds, two_sided
from napari_medgpu.plugin.maps_field import Maps
from napari_medgpu.plugin.placement import has_gradients

_MODEL = ("design", "contrasts", "formula", "f_tests", "blocks")


class GroupPanel(InferencePanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        contrasts = Lines(
            "contrasts",
            "Contrasts",
            "One on each line: an expression, weights such as 1 -1 0, or FSL's design.con. "
            "Semicolons join several into one F test.",
            "such as: patients - controls",
            files="Contrasts (*.con *.csv *.txt *.xlsx *.xls *.ods)",
        )
        self.preview = DesignPreview(self._prepare_design, contrasts, DesignPicture())
        self.maps = Maps(
            "maps",
            "Maps",
            "One map a subject: the frames of a 4D layer, several layers, or files.",
            suits=lambda layer: layer.ndim == 4 and not has_gradients(layer),
        )
        super().__init__(
            napari_viewer,
            operator=mg.fmri.group_test,
            public_name="fmri.group_test",
            about="",
            scan=self.maps,
            options=[
                Mask(),
                Text(
                    "design",
                    "Table",
                    "A participants table with a row for each map, FSL's design.mat, or a matrix as CSV.",
                    "none: test the mean",
                    files="Tables and designs (*.tsv *.csv *.txt *.mat *.xlsx *.xls *.ods)",
                ),
                Text(
                    "formula",
                    "Formula",
                    "The table's columns to fit, joined by + or *. Without one, all columns are fitted, with a mean.",
                    "such as: group + age",
                ),
                contrasts,
                self.preview,
                inference_kinds(),
                Count("n_permutations", "Shuffles", "More give more exact p values.", step=1000),
                two_sided(),
            ],
            rare=[
                *cluster_options(),
                Choice(
                    "tfce_convention",
                    "TFCE as",
                    "The exact integral, or another program's sum over steps.",
                    {"the exact integral": "exact", "PALM": "palm", "FSL randomise": "randomise"},
                ),
                Text(
                    "f_tests",
                    "F tests",
                    "FSL's design.fts, which says which contrasts to test together.",
                    "none",
                    files="F tests (*.fts *.csv *.txt *.xlsx *.xls *.ods)",
                ),
                Text(
                    "blocks",
                    "Blocks",
                    "Maps are shuffled only within these: a column, such as the subject, or FSL's design.grp.",
                    "none",
                    files="Blocks (*.grp *.csv *.txt *.xlsx *.xls *.ods)",
                ),
                Switch("whole_blocks", "Whole blocks", "Shuffle the blocks as units, and not within them."),
                Text(
                    "subjects",
                    "Subjects",
                    "Whose each map is: auto for the table's IDs or the maps' names, independent, a column or a file.",
                    "auto",
                    files="Labels (*.grp *.csv *.txt *.xlsx *.xls *.ods)",
                ),
                Text(
                    "variance_groups",
                    "Variance groups",
                    "Maps that may differ in variance: auto for the groups compared, pooled, a column or a file.",
                    "auto",
                    files="Labels (*.grp *.csv *.txt *.xlsx *.xls *.ods)",
                ),
                Choice(
                    "uncovered",
                    "Uncovered voxels",
                    "Those where some map has no data, such as outside its own mask.",
                    {"leave out": "omit", "take as data": "keep"},
                ),
                Switch("registered", "Registered", "The maps lie in one space, whatever their names and outlines say."),
                Choice(
                    "shuffle",
                    "Shuffle by",
                    "Automatic flips signs to test a mean or to compare groups, and otherwise permutes.",
                    {"automatic": "auto", "permuting": "permute", "flipping signs": "flip"},
                ),
                Amount("variance_fwhm", "Variance FWHM", "Smooths the variance by so many mm, for small groups."),
                Seed(),
            ],
        )
        for name in ("maps", *_MODEL):
            self.fields[name].widget.changed.connect(self.preview.refresh)

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self.preview.refresh()

    def _prepare_design(self) -> Build | None:
        if self.maps.widget.value is None:
            return None
        find_names = self.maps.names()
        model = {name: self.fields[name].value(None) for name in _MODEL}

        def build() -> tuple[Design, Sequence[str]]:
            if len(names := find_names()) < 2:
                raise mg.MedGPUError("This is one map. Choose a 4D layer, select several layers, or choose files.")
            return build_design(names, **model), names

        return build
