"""The sentences of a methods paragraph that describe a group test."""

import numpy as np

from napari_medgpu.core.result import Result
from napari_medgpu.stats.analysis import Contrast, Design
from napari_medgpu.stats.glm import model_for
from napari_medgpu.stats.reporting.methods_correction import Methods

REFERENCES = {
    "Freedman and Lane, 1983": "Freedman D, Lane D (1983). A nonstochastic interpretation of reported significance "
    "levels. Journal of Business & Economic Statistics 1:292-298. doi:10.1080/07350015.1983.10509354",
    "Welch, 1951": "Welch BL (1951). On the comparison of several mean values: an alternative approach. Biometrika "
    "38:330-336. doi:10.1093/biomet/38.3-4.330",
    "Winkler et al., 2014": "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference "
    "for the general linear model. NeuroImage 92:381-397. doi:10.1016/j.neuroimage.2014.01.060",
}


class GroupMethods(Methods):
    def __init__(self, result: Result, prefix: str) -> None:
        super().__init__(result, prefix)
        is_f = self._letter == "F"
        table = result.tables["design"]
        self._design = Design(table.to_numpy(np.float64), tuple(table.columns), ())
        self._contrast = Contrast(self._own["contrast"], self._weights, is_f)
        self._model = model_for(self._design, self._contrast)
        self._smoothed = self._settings["variance_fwhm"] > 0 and not is_f
        self._letter = "pseudo-t" if self._smoothed else self._letter

    def model(self) -> list[str]:
        summary = self._result.summary
        matrix = self._design.matrix
        contrast = self._contrast
        maps = f"{summary['subjects']} maps"
        if "maps" in summary:
            maps = f"{summary['maps']} maps of {summary['subjects']} subject{'s' * (summary['subjects'] > 1)}"
        sentences = [
            f"Permutation inference (Winkler et al., 2014) was carried out with napari-medgpu {self._result.version} "
            f"on {maps}, in {summary[self._units]:,} {self._units}."
        ]
        if self._units == "regions":
            sentences.append(f"Each map gave its {self._settings['measure'].removesuffix('_mm3')} for each region.")
        if left_out := summary.get("voxels_not_covered"):
            sentences.append(f"A further {left_out:,} voxels, in which some map had no data, were left out.")
        if averaged := self._own.get("averaged_into"):
            sentences.append(f"Each subject's repeated maps were averaged, which left {averaged}.")
        sides = "two-sided" if self._two_sided else "one-sided"
        if matrix.shape[1] == 1 and np.ptp(matrix) == 0 and not contrast.is_f:
            side = (
                "different from"
                if self._two_sided
                else "above"
                if contrast.weights[0, 0] * matrix[0, 0] > 0
                else "below"
            )
            sentences.append(
                f"A {sides} one-sample t test ({self._own['df']} degrees of freedom) tested for a mean {side} zero."
            )
        else:
            formula = f" ({self._settings['formula']})" if self._settings["formula"] else ""
            weights = "; ".join(" ".join(f"{weight:z.4g}" for weight in row) for row in contrast.weights)
            test = f"an F test ({self._model.rank} and " if contrast.is_f else f"a {sides} t test ("
            sentences += [
                f"A general linear model{formula} with the columns {', '.join(self._design.columns)} was fitted.",
                f'The contrast "{contrast.name}" [{weights}] was tested with {test}{self._own["df"]} degrees of '
                "freedom).",
            ]
        if sizes := self._own.get("variance_groups"):
            sentences.append(
                f"Each variance group (of {sizes} maps) had its own variance, as in Welch's test (Welch, 1951)."
            )
        if self._smoothed:
            fwhm = self._settings["variance_fwhm"]
            sentences.append(f"The variance was smoothed with a Gaussian of {fwhm:g} mm FWHM, giving a pseudo-t.")
        return sentences

    def shuffling(self) -> list[str]:
        count = self._own["shuffles"]
        name = self._own["shuffling"]
        drawn = (
            f"{count:,} {name} (the unshuffled data and {count - 1:,} drawn at random, seed {self._settings['seed']})"
        )
        used = f"all {count:,} distinct {name}" if self._own["exhaustive"] else drawn
        blocks = self._settings["blocks"]
        if self._own.get("shuffled_by_subject"):
            used += ", with each subject's maps as one block"
        elif blocks is not None and self._settings["whole_blocks"]:
            used += f" of {len(set(blocks))} whole exchangeability blocks"
        elif blocks is not None and name == "permutations":  # single maps are flipped whatever their block
            used += f" within {len(set(blocks))} exchangeability blocks"
        sentences = [f"The null distribution was built from {used}."]
        if " and " in name:
            sentences.append("Each p value is the larger of that from the sign flips and that from the permutations.")
        nuisance = self._model.nuisance
        # Permuting the data, and permuting what is left of them after their mean, are the same test.
        if nuisance.size and (name != "permutations" or np.ptp(nuisance, axis=0).max() > 1e-6):
            sentences.append("Nuisance effects were handled by shuffling their residuals (Freedman and Lane, 1983).")
            if self._own.get("residuals_rescaled"):
                sentences.append(
                    "Their parts between and within blocks were each rescaled for the degrees of freedom that the "
                    "nuisance took."
                )
        return sentences
