"""Prints the quality tables in docs/methods/denoising.md: `python -m benchmarks.denoising_quality [--device cpu]`.

It needs scikit-image, DIPY and the real data in MEDGPU_TEST_DATA. Total variation is tuned against the truth;
`denoise.adaptive` sees only the noisy image.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, optimize

import napari_medgpu as mg

IMAGES = {
    "Heart": ("denoise/heart_clean.nii.gz", np.s_[:]),
    "Ultrasound": ("files/itksnap/img4d_11f.nii.gz", np.s_[:]),
    "T1": ("files/nifti/mniLR.nii.gz", np.s_[20:70, 20:90, 15:75]),
}
SCANS = {
    "20 directions, b = 2000": ("dmri/wholebrain/ortho.nii.gz", np.s_[:, 10:26, 16:56, 16:56]),
    "The same, oblique": ("dmri/wholebrain/2axis.nii.gz", np.s_[:, 10:26, 16:56, 16:56]),
    "103 volumes, one slice": ("dmri/b1k_b2k/dwi.nii.gz", np.s_[:, :1, 30:70, 30:70]),
    "Eight shells, one slice": ("dmri/b6k/dwi.nii.gz", np.s_[:, :1, 30:70, 30:70]),
}
NOISES = ("white", "correlated", "Poisson", "varying", "Rician")
WAYS: tuple[dict[str, Any], ...] = ({}, {"refine": False}, {"method": "monomial"})


def psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    return -10 * math.log10(np.mean((estimate - truth) ** 2))


def with_noise(clean: np.ndarray, kind: str, sigma: float | None = None) -> np.ndarray:
    random = np.random.default_rng(0)
    white = random.normal(size=clean.shape)
    if kind == "Poisson":
        return random.poisson(30 * clean) / 30
    if kind == "Rician":
        return np.asarray(np.hypot(clean + 0.08 * white, random.normal(0, 0.08, clean.shape)))
    if kind == "correlated":
        blurred = ndimage.gaussian_filter(white, 0.7, axes=(-3, -2, -1))
        return np.asarray(clean + 0.07 * blurred / blurred.std())
    return clean + white * (np.linspace(0.03, 0.12, clean.shape[-1]) if kind == "varying" else sigma or 0.1)


def tuned_total_variation(noisy: np.ndarray, clean: np.ndarray) -> float:
    from skimage.restoration import denoise_tv_chambolle

    def loss(log_weight: float) -> float:
        return -psnr(denoise_tv_chambolle(noisy.astype(np.float32), math.exp(log_weight)), clean)

    return -float(optimize.minimize_scalar(loss, bounds=(-4, -1), options={"xatol": 0.1}).fun)


def diffusion_scores(path: Path, box: tuple[slice, ...], sigma: float, device: str) -> list[tuple[float, float]]:
    """PSNR and the mean error of FA in the head, for ours and for MP-PCA. The scan as measured is the truth."""
    from dipy.core.gradients import gradient_table
    from dipy.denoise.localpca import mppca
    from dipy.reconst.dti import TensorModel

    scan = mg.load(path)
    assert scan.gradients is not None
    clean = scan.data[box] / np.percentile(scan.data[box][0], 99)
    noisy, head = with_noise(clean, "white", sigma), clean[0] > 0.12
    model = TensorModel(gradient_table(scan.gradients.bvals, bvecs=scan.gradients.bvecs))

    def fa(signal: np.ndarray) -> float:
        return float(model.fit(signal[:, head].T).fa.mean())

    ours = mg.denoise.adaptive(scan.with_data(noisy), device=device).data
    radius = np.array([2, 2, 2] if clean.shape[1] > 1 else [5, 5, 0])  # about 125 voxels in a patch
    theirs = mppca(noisy.T, patch_radius=radius, suppress_warning=True).T
    return [(psnr(result, clean), fa(result) - fa(clean)) for result in (ours, theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.denoising_quality", description=__doc__)
    parser.add_argument("--device", default="auto")
    device = parser.parse_args().device
    if "MEDGPU_TEST_DATA" not in os.environ:
        parser.error("set MEDGPU_TEST_DATA to the folder of real data")
    folder = Path(os.environ["MEDGPU_TEST_DATA"])

    print("| Image | Noise | Noisy | Tuned TV | Default | `refine=False` | Monomial |\n|---|---|---|---|---|---|---|")
    for name, (file, box) in IMAGES.items():
        clean = mg.load(folder / file).data
        clean = (clean / clean.max())[box]
        for kind in NOISES:
            noisy = with_noise(clean, kind)
            options: dict[str, Any] = {"device": device, "noise": "rician" if kind == "Rician" else "auto"}
            ours = [psnr(mg.denoise.adaptive(noisy, **way, **options), clean) for way in WAYS]
            scores = " | ".join(f"{dB:.1f}" for dB in (psnr(noisy, clean), tuned_total_variation(noisy, clean), *ours))
            print(f"| {name} | {kind} | {scores} |", flush=True)

    print("\n| Scan | Noise | PSNR | MP-PCA's | FA's bias | MP-PCA's |\n|---|---|---|---|---|---|")
    for name, (file, slices) in SCANS.items():
        for sigma in (0.02, 0.04, 0.08):
            (ours_db, ours_fa), (their_db, their_fa) = diffusion_scores(folder / file, slices, sigma, device)
            print(
                f"| {name} | {sigma} | {ours_db:.1f} | {their_db:.1f} | {ours_fa:+.3f} | {their_fa:+.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
