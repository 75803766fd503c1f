"""The sentences of a methods paragraph that describe a subject test."""

import math

from napari_medgpu.stats.reporting.methods_correction import Methods

REFERENCES = {
    "Eklund et al., 2011": "Eklund A, Andersson M, Knutsson H (2011). Fast random permutation tests enable objective "
    "evaluation of methods for single-subject fMRI analysis. International Journal of Biomedical Imaging 2011:627947. "
    "doi:10.1155/2011/627947",
    "Friman et al., 2003": "Friman O, Borga M, Lundberg P, Knutsson H (2003). Adaptive analysis of fMRI data. "
    "NeuroImage 19:837-845. doi:10.1016/S1053-8119(03)00077-6",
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


class SubjectMethods(Methods):
    def model(self) -> list[str]:
        summary = self._result.summary
        settings = self._settings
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
            response = _RESPONSES[settings["hrf"]] + (" and its temporal derivative" if settings["derivative"] else "")
            drift = _DRIFTS[settings["drift"]].format(high_pass=settings["high_pass"])
            sentences.append(f"Each condition was modelled {response}, and each run had {drift}.")
        if settings["confounds"]:
            sentences.append(f"The confounds were {', '.join(settings['confounds'])}.")
        sentences += self._preparation()
        fwhm = settings.get("added_fwhm", settings["fwhm"])
        contrast = f'The contrast "{self._own["contrast"]}"'
        df = self._own["df"]
        sides = "two-sided" if self._two_sided else "one-sided"
        if self._letter == "correlation":
            filters = "4 filters within each slice" if settings["basis"] == "2d" else "7 three-dimensional filters"
            return [
                *sentences,
                f"{contrast} was tested by restricted canonical correlation analysis (Friman et al., 2003): in each "
                f"voxel, its partial correlation with a mixture of {filters} (up to {fwhm:g} mm FWHM) was "
                "maximised exactly over non-negative weights.",
            ]
        if fwhm:
            sentences.append(f"The data were smoothed within the mask by a Gaussian of {fwhm:g} mm FWHM.")
        test = "an F test" if self._letter == "F" else f"a {sides} t test"
        fit = "ordinary least squares" if settings["noise_model"] == "ols" else "voxelwise AR(1) prewhitening"
        return [*sentences, f"{contrast} was tested with {test}, using {fit} ({df} residual degrees of freedom)."]

    def _preparation(self) -> list[str]:
        """Results of older versions lack these settings."""
        settings = self._settings
        sentences = []
        if removed := sum(settings.get("removed_columns", ())):
            sentences.append(f"Drift or confounds that had been removed beforehand took {removed} further regressors.")
        if outliers := sum(map(len, settings.get("outliers", ()))):
            sentences.append(f"Outlying volumes ({outliers}) each had a regressor of their own.")
        if self._result.summary.get("effect_unit") == "%":
            runs = "The runs were scaled to one mean, and effects" if len(settings["volumes"]) > 1 else "Effects"
            sentences.append(f"{runs} are in percent of each voxel's mean.")
        elif settings.get("scaling") == "percent" and len(settings["volumes"]) > 1:
            sentences.append("The runs were scaled to one level.")
        if (added := settings.get("added_fwhm", settings["fwhm"])) < settings["fwhm"]:
            earlier = math.sqrt(settings["fwhm"] ** 2 - added**2)
            sentences.append(f"The data had been smoothed by {earlier:.2g} mm FWHM beforehand.")
        return sentences

    def shuffling(self) -> list[str]:
        settings = self._settings
        smoothed_once = settings.get("null_model") == "adaptive" and self._letter != "correlation"
        residuals = "smoothed residuals" if smoothed_once else "residuals"
        then = "fitted" if smoothed_once else "analysed"
        excess = self._own.get("excess_variance")
        widened = [f"For noise at the task's frequency, their variance was raised {excess:.2f}-fold."] if excess else []
        return [
            f"The null distribution was built from the observed data and {self._own['shuffles'] - 1:,} random "
            f"permutations in time (seed {settings['seed']}; Eklund et al., 2011).",
            f"The {residuals} were whitened with voxelwise AR({settings['ar_order']}) models, fitted to the spatially "
            "pooled autocorrelations of the smoothed residuals with a correction for bias (Worsley et al., 2002).",
            *(["They were then given the spatial smoothness of their slow part."] if smoothed_once else []),
            f"In each permutation they were reordered{' within runs' * (len(settings['volumes']) > 1)}, alike in all "
            f"voxels, then recoloured and {then} like the observed data.",
            *widened,
        ]
