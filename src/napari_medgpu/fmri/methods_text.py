"""A paragraph for a paper's methods section, written from what a permutation test's `Result` says was done."""

import numpy as np

from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.fmri.analysis import Contrast, Design
from napari_medgpu.fmri.glm import model_for
from napari_medgpu.fmri.inference import ALPHA, critical_value, least_p
from napari_medgpu.result import Result

_REFERENCES = {
    "Bullmore et al., 1999": "Bullmore ET et al. (1999). Global, voxel, and cluster tests, by theory and permutation, "
    "for a difference between two groups of structural MR images of the brain. IEEE Transactions on Medical Imaging "
    "18:32-42. doi:10.1109/42.750253",
    "Eklund et al., 2011": "Eklund A, Andersson M, Knutsson H (2011). Fast random permutation tests enable objective "
    "evaluation of methods for single-subject fMRI analysis. International Journal of Biomedical Imaging 2011:627947. "
    "doi:10.1155/2011/627947",
    "Freedman and Lane, 1983": "Freedman D, Lane D (1983). A nonstochastic interpretation of reported significance "
    "levels. Journal of Business & Economic Statistics 1:292-298. doi:10.1080/07350015.1983.10509354",
    "Friman et al., 2003": "Friman O, Borga M, Lundberg P, Knutsson H (2003). Adaptive analysis of fMRI data. "
    "NeuroImage 19:837-845. doi:10.1016/S1053-8119(03)00077-6",
    "Nichols and Holmes, 2002": "Nichols TE, Holmes AP (2002). Nonparametric permutation tests for functional "
    "neuroimaging: a primer with examples. Human Brain Mapping 15:1-25. doi:10.1002/hbm.1058",
    "Smith and Nichols, 2009": "Smith SM, Nichols TE (2009). Threshold-free cluster enhancement: addressing problems "
    "of smoothing, threshold dependence and localisation in cluster inference. NeuroImage 44:83-98. "
    "doi:10.1016/j.neuroimage.2008.03.061",
    "Winkler et al., 2014": "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference "
    "for the general linear model. NeuroImage 92:381-397. doi:10.1016/j.neuroimage.2014.01.060",
    "Worsley et al., 2002": "Worsley KJ et al. (2002). A general statistical analysis for fMRI data. NeuroImage "
    "15:1-15. doi:10.1006/nimg.2001.0933",
}
_RESPONSES = {
    "spm": "with SPM's canonical haemodynamic response",
    "glover": "with Glover's haemodynamic response",
    "none": "by its timing, with no haemodynamic response",
}
_DRIFTS = {
    "cubic": "a cubic drift",
    "cosine": "a drift of cosines up to {high_pass:g} Hz",
    "none": "a constant, but no drift",
}
_TFCE_CONVENTIONS = {
    "exact": "integrated over all heights",
    "palm": "summed in steps as in PALM",
    "randomise": "summed in steps as in FSL randomise",
}


def methods_text(result: Result, prefix: str = "", kind: str = "voxel", alpha: float = ALPHA) -> str:
    """How the contrast whose names start with `prefix` was tested and corrected, followed by the works cited."""
    if result.operator not in ("fmri.group_test", "fmri.subject_test") or "contrasts" not in result.settings:
        raise MedGPUError("A methods paragraph can be written only for a result of fmri.group_test or subject_test.")
    check_choice("The prefix", prefix, [name.removesuffix("null") for name in result.tables if name.endswith("null")])
    check_choice("The inference", kind, result.tables[f"{prefix}null"].columns)
    if alpha < (least := least_p(result.tables[f"{prefix}null"]["voxel"].to_numpy())):
        raise MedGPUError(f"These shuffles allow no p below {least:.2g}. Raise the level, or use more shuffles.")
    test = (_GroupTest if result.operator == "fmri.group_test" else _SubjectTest)(result, prefix)
    sentences = [*test.model(), *test.shuffling(), *test.correction(kind, alpha)]
    cited = [entry for key, entry in _REFERENCES.items() if any(f"{key})" in text for text in sentences)]
    return "\n\n".join([" ".join(sentences), "\n".join(cited)]) + "\n"


class _Test:
    def __init__(self, result: Result, prefix: str) -> None:
        self._result, self._prefix, self._settings = result, prefix, result.settings
        self._own = {key.removeprefix(prefix): value for key, value in result.summary.items() if key.startswith(prefix)}
        self._letter = self._own["statistic"]
        self._two_sided = result.maps[prefix + self._letter].two_sided
        self._weights = np.array(self._settings["contrasts"][self._own["contrast"]])

    @property
    def _height(self) -> str:
        return f"|{self._letter}|" if self._two_sided else self._letter

    def correction(self, kind: str, alpha: float) -> list[str]:
        sentences, connectivity = [], self._settings["connectivity"]
        score = {"voxel": self._height, "extent": "cluster extent", "mass": "cluster mass", "tfce": "TFCE"}[kind]
        if kind in ("extent", "mass"):
            chosen = self._settings["cluster_threshold"] is not None or self._letter not in ("t", "F")  # no such p
            p = "" if chosen else f" ({'two-sided ' * self._two_sided}uncorrected p < 0.001)"
            sentences.append(
                f"Clusters were formed from voxels with {self._height} > {self._own['cluster_threshold']:.4g}"
                f"{p}, with {connectivity or 26}-connectivity"
                f"{' and the two signs kept apart' * self._two_sided}."
            )
        if kind == "mass":
            sentences.append(f"A cluster's mass was the sum of its {self._height} values (Bullmore et al., 1999).")
        if kind == "tfce":
            convention = self._settings.get("tfce_convention", "exact")
            on_z = ", converted to z," if self._letter == "F" or convention == "palm" else ""
            sentences.append(
                f"The {self._letter} map{on_z} underwent threshold-free cluster enhancement (TFCE; Smith and Nichols, "
                f"2009) with H = 2, E = 0.5 and {connectivity or 6}-connectivity, {_TFCE_CONVENTIONS[convention]}."
            )
        critical = critical_value(self._result.tables[f"{self._prefix}null"][kind].to_numpy(), alpha)
        value = f"{critical:,.0f}" if kind == "extent" or abs(critical) >= 1000 else f"{critical:.4g}"
        sentences.append(
            f"The family-wise error rate was controlled at {alpha:g} using the null distribution of the maximum "
            f"{score} over all voxels (Nichols and Holmes, 2002); the critical value was {value}"
            f"{' voxels' * (kind == 'extent')}."
        )
        if (count := len(self._settings["contrasts"])) > 1:
            sentences.append(f"No correction was made across the {count} contrasts that were tested.")
        return sentences


class _GroupTest(_Test):
    def __init__(self, result: Result, prefix: str) -> None:
        super().__init__(result, prefix)
        is_f, table = self._letter == "F", result.tables["design"]
        self._design = Design(table.to_numpy(np.float64), tuple(table.columns), ())
        self._contrast = Contrast(self._own["contrast"], self._weights, is_f)
        self._model = model_for(self._design, self._contrast)
        self._smoothed = self._settings["variance_fwhm"] > 0 and not is_f
        self._letter = "pseudo-t" if self._smoothed else self._letter

    def model(self) -> list[str]:
        summary, matrix, contrast = self._result.summary, self._design.matrix, self._contrast
        sentences = [
            f"Permutation inference (Winkler et al., 2014) was carried out with napari-medgpu {self._result.version} "
            f"on {summary['subjects']} maps, in {summary['voxels']:,} voxels."
        ]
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
                f"A {sides} one-sample t test ({self._model.df} degrees of freedom) tested for a mean {side} zero."
            )
        else:
            formula = f" ({self._settings['formula']})" if self._settings["formula"] else ""
            weights = "; ".join(" ".join(f"{weight:z.4g}" for weight in row) for row in contrast.weights)
            test = f"an F test ({self._model.rank} and " if contrast.is_f else f"a {sides} t test ("
            sentences += [
                f"A general linear model{formula} with the columns {', '.join(self._design.columns)} was fitted.",
                f'The contrast "{contrast.name}" [{weights}] was tested with {test}{self._model.df} degrees of '
                "freedom).",
            ]
        if self._smoothed:
            fwhm = self._settings["variance_fwhm"]
            sentences.append(f"The variance was smoothed with a Gaussian of {fwhm:g} mm FWHM, giving a pseudo-t.")
        return sentences

    def shuffling(self) -> list[str]:
        count, name = self._own["shuffles"], self._own["shuffling"]
        drawn = (
            f"{count:,} {name} (the unshuffled data and {count - 1:,} drawn at random, seed {self._settings['seed']})"
        )
        used = f"all {count:,} distinct {name}" if self._own["exhaustive"] else drawn
        if (blocks := self._settings["blocks"]) is not None and self._settings["whole_blocks"]:
            used += f" of {len(set(blocks))} whole exchangeability blocks"
        elif blocks is not None and name == "permutations":  # single maps are flipped whatever their block
            used += f" within {len(set(blocks))} exchangeability blocks"
        sentences = [f"The null distribution was built from {used}."]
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


class _SubjectTest(_Test):
    def model(self) -> list[str]:
        summary, settings = self._result.summary, self._settings
        runs = f"{summary['runs']} runs with {summary['volumes']:,} volumes in all"
        runs = runs if summary["runs"] > 1 else f"One run of {summary['volumes']:,} volumes"
        tr = ", ".join(f"{tr:g}" for tr in dict.fromkeys(settings["tr"]))
        sentences = [
            f"{runs} (TR {tr} s) {'were' if summary['runs'] > 1 else 'was'} analysed with napari-medgpu "
            f"{self._result.version}, in {summary['voxels']:,} voxels."
        ]
        if settings["ready_design"]:
            sentences.append(f"The design matrix had {self._result.tables['design'].shape[1]} columns.")
        else:
            response = _RESPONSES[settings["hrf"]] + " and its temporal derivative" * settings["derivative"]
            drift = _DRIFTS[settings["drift"]].format(high_pass=settings["high_pass"])
            sentences.append(f"Each condition was modelled {response}, and each run had {drift}.")
        if settings["confounds"]:
            sentences.append(f"The confounds were {', '.join(settings['confounds'])}.")
        contrast, df = f'The contrast "{self._own["contrast"]}"', self._own["df"]
        sides = "two-sided" if self._two_sided else "one-sided"
        if self._letter == "correlation":
            filters = "4 filters within each slice" if settings["basis"] == "2d" else "7 three-dimensional filters"
            return [
                *sentences,
                f"{contrast} was tested by restricted canonical correlation analysis (Friman et al., 2003): in each "
                f"voxel, its partial correlation with a mixture of {filters} (up to {settings['fwhm']:g} mm FWHM) was "
                "maximised exactly over non-negative weights.",
            ]
        if settings["fwhm"]:
            sentences.append(f"The data were smoothed within the mask by a Gaussian of {settings['fwhm']:g} mm FWHM.")
        test = "an F test" if self._letter == "F" else f"a {sides} t test"
        fit = "ordinary least squares" if settings["noise_model"] == "ols" else "voxelwise AR(1) prewhitening"
        return [*sentences, f"{contrast} was tested with {test}, using {fit} ({df} residual degrees of freedom)."]

    def shuffling(self) -> list[str]:
        settings = self._settings
        return [
            f"The null distribution was built from the observed data and {self._own['shuffles'] - 1:,} random "
            f"permutations in time (seed {settings['seed']}; Eklund et al., 2011).",
            f"The residuals were whitened with voxelwise AR({settings['ar_order']}) models, fitted to the spatially "
            "pooled autocorrelations of the smoothed residuals with a correction for bias (Worsley et al., 2002).",
            f"In each permutation they were reordered{' within runs' * (len(settings['volumes']) > 1)}, alike in all "
            "voxels, then recoloured and analysed like the observed data.",
        ]
