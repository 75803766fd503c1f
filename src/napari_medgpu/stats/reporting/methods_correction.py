"""The part of a methods paragraph that every permutation test shares: how it was corrected."""

import numpy as np

from napari_medgpu.core.result import Result
from napari_medgpu.stats.inference import critical_value

REFERENCES = {
    "Bullmore et al., 1999": "Bullmore ET et al. (1999). Global, voxel, and cluster tests, by theory and permutation, "
    "for a difference between two groups of structural MR images of the brain. IEEE Transactions on Medical Imaging "
    "18:32-42. doi:10.1109/42.750253",
    "Nichols and Holmes, 2002": "Nichols TE, Holmes AP (2002). Nonparametric permutation tests for functional "
    "neuroimaging: a primer with examples. Human Brain Mapping 15:1-25. doi:10.1002/hbm.1058",
    "Smith and Nichols, 2009": "Smith SM, Nichols TE (2009). Threshold-free cluster enhancement: addressing problems "
    "of smoothing, threshold dependence and localisation in cluster inference. NeuroImage 44:83-98. "
    "doi:10.1016/j.neuroimage.2008.03.061",
}
_TFCE_CONVENTIONS = {
    "exact": "integrated over all heights",
    "palm": "summed in steps as in PALM",
    "randomise": "summed in steps as in FSL randomise",
}


class Methods:
    def __init__(self, result: Result, prefix: str) -> None:
        self._result = result
        self._prefix = prefix
        self._settings = result.settings
        self._own = {key.removeprefix(prefix): value for key, value in result.summary.items() if key.startswith(prefix)}
        self._letter = self._own["statistic"]
        self._units = "voxels" if result.maps else "regions"
        if result.maps:
            self._two_sided = result.maps[prefix + self._letter].two_sided
        else:
            self._two_sided = self._settings["two_sided"] and self._letter != "F"
        self._weights = np.array(self._settings["contrasts"][self._own["contrast"]])

    @property
    def _height(self) -> str:
        return f"|{self._letter}|" if self._two_sided else self._letter

    def correction(self, kind: str, alpha: float) -> list[str]:
        sentences = []
        connectivity = self._settings["connectivity"]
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
            f"{score} over all {self._units} (Nichols and Holmes, 2002); the critical value was {value}"
            f"{' voxels' * (kind == 'extent')}."
        )
        if (count := len(self._settings["contrasts"])) > 1:
            sentences.append(f"No correction was made across the {count} contrasts that were tested.")
        return sentences
