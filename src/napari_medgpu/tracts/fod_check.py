"""Whether coefficients are FODs in MRtrix3's basis. NIfTI records neither, but an FOD has no large negative lobes."""

import numpy as np

from napari_medgpu.core import harmonics
from napari_medgpu.errors import MedGPUError

_VOXELS = 1000
_AXES = 200
_MOST_NEGATIVE = 0.5  # the volume of the negative lobes, over that of the positive ones
_CLEARLY_LESS = 0.5
_NEGLIGIBLE = 0.05
_ONE_SIGN = 0.5  # a coefficient's mean, over that of its size
_ALIKE = 0.1


def check_fods(values: np.ndarray, order: int, name: str) -> None:
    """Refuse (coefficients, voxels) that are something else, or in DIPY's default basis."""
    if not values.size:
        return
    sample = values[:, np.linspace(0, values.shape[1] - 1, min(values.shape[1], _VOXELS)).astype(int)].astype(
        np.float64
    )
    means = sample[1:].mean(axis=1)
    if (means > _ONE_SIGN * np.abs(sample[1:]).mean(axis=1)).all() and means.min() > _ALIKE * np.median(means):
        raise MedGPUError(
            f"{name} is no FOD: its volumes are all positive, as a scan's are. Deconvolve it first, with its gradients."
        )
    basis = harmonics.basis(harmonics.spiral(_AXES), order)

    def negative_share(coefficients: np.ndarray) -> float:
        amplitudes = basis @ coefficients
        return float(-amplitudes[amplitudes < 0].sum() / max(amplitudes[amplitudes > 0].sum(), 1e-300))

    degrees = harmonics.degrees(order)
    own = negative_share(sample)
    swapped = negative_share(sample[degrees * (degrees + 1) - np.arange(len(degrees))])  # m for -m
    if own > _NEGLIGIBLE and swapped < _CLEARLY_LESS * min(own, _MOST_NEGATIVE):
        raise MedGPUError(
            f"{name} is not in MRtrix3's basis: it has negative lobes that vanish in DIPY's default one, descoteaux07. "
            "Convert it to tournier07 with legacy=False, in scanner axes, or deconvolve the scan here."
        )
    if own > _MOST_NEGATIVE:
        raise MedGPUError(
            f"{name} is no FOD: read as harmonics, it has nearly as much below 0 as above. Give the fod of a "
            "deconvolution, or MRtrix3's."
        )
