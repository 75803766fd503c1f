"""Permutation tests of a whole brain. nilearn gets as many cores as the CPU path."""

import os
from functools import partial
from typing import Any
from unittest import mock

import nibabel
import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, brain_mask, measure, noise, on_all_cores, peer, seconds
from napari_medgpu.compute import in_threads, thread_count

SUBJECTS, VOXELS = 49, 230_000
SMOOTHING = 1.5  # voxels, which is 7 mm FWHM on the 2 mm grid


def study(subjects: int, mask: np.ndarray) -> np.ndarray:
    """Smooth noise, with an effect in a block."""
    maps = noise((subjects, *mask.shape))
    in_threads(lambda one: ndimage.gaussian_filter(one, SMOOTHING, output=one), maps)
    maps[(slice(None), *(slice(n // 2, n // 2 + 8) for n in mask.shape))] += maps[0].std()
    return maps


def _nilearn(maps: np.ndarray, mask: np.ndarray, count: int, shuffles: int, **options: Any) -> Row:
    if not (nilearn := peer("nilearn.mass_univariate")):
        return {}
    from nilearn.maskers import NiftiMasker

    masker = NiftiMasker(nibabel.Nifti1Image(mask.astype(np.uint8), np.eye(4))).fit()
    options = {"tested_vars": np.ones((len(maps), 1)), "model_intercept": False, "masker": masker} | options
    test = partial(nilearn.permuted_ols, target_vars=maps[:, mask], two_sided_test=False, random_state=0, **options)
    cores = thread_count()
    test = partial(test, n_jobs=cores)
    test(n_perm=cores, tfce=False, threshold=None)  # starts its workers
    few, many = (seconds(partial(test, n_perm=n * cores)) for n in (1, 1 + count))  # the difference has no set-up in it
    return {
        "peer": on_all_cores("nilearn"),
        "peer_seconds": few + (many - few) * shuffles / (count * cores),
        "note": f"peer scaled up from {count * cores:,} shuffles",
    }


def _tfce_package(maps: np.ndarray, mask: np.ndarray, shuffles: int) -> Row:
    if not (package := peer("tfce")):
        return {}
    fields = np.ascontiguousarray(np.moveaxis(maps[:10] * mask / maps[0].std(), 0, -1))
    time = seconds(lambda: package.tfce(fields, connectivity=6, two_sided=False))
    return {
        "peer": "`tfce`, one core",
        "peer_seconds": time * shuffles / 10,
        "note": "peer: the transform alone, scaled up from 10 maps",
    }


def run(device: str, quick: bool) -> list[Row]:
    shuffles, mask = 1000 if quick else 10_000, brain_mask(VOXELS)
    maps = study(SUBJECTS, mask)
    covariates = np.random.default_rng(0).normal(size=(SUBJECTS, 4))
    covariates -= covariates.mean(axis=0)

    def row(
        what: str,
        maps: np.ndarray = maps,
        mask: np.ndarray = mask,
        repeats: int = 5,
        device: str = device,
        **options: Any,
    ) -> Row:
        test = partial(mg.fmri.group_test, maps, mask=mask, n_permutations=shuffles, device=device, **options)
        job = f"`fmri.group_test`, {len(maps):,} x {mask.sum():,}, {shuffles:,} shuffles: {what}"
        return {"job": job} | measure(test, 1 if device == "cpu" else repeats)

    design = {"design": np.column_stack([np.ones(SUBJECTS), covariates]), "contrasts": [1, 0, 0, 0, 0]}
    tfce = row("TFCE", inference="tfce")
    rows = [
        row("voxelwise") | _nilearn(maps, mask, 25, shuffles),
        row("voxelwise, 4 nuisance columns", **design)
        | _nilearn(maps, mask, 25, shuffles, confounding_vars=covariates),
        row("cluster extent and mass", inference=("extent", "mass"))
        | _nilearn(maps, mask, 10, shuffles, threshold=0.001),
        tfce | _nilearn(maps, mask, 1, shuffles, tfce=True),
        tfce | _tfce_package(maps, mask, shuffles),
    ]
    if device != "cpu":
        rows.insert(1, row(f"voxelwise, on {thread_count()} CPU cores", device="cpu"))
    groups = np.eye(2)[(np.arange(SUBJECTS) >= 19).astype(int)]
    two = {"design": np.column_stack([groups, covariates[:, :2]]), "contrasts": [1, -1, 0, 0]}
    rows += [
        row("groups of 19 and 30, 2 nuisance columns", **two),
        row("the same, with pooled variance", **two, variance_groups="pooled"),
        row("the same groups, TFCE", **two, inference="tfce"),
        row("F over three groups", design=np.eye(3)[np.arange(SUBJECTS) % 3], contrasts={"F": np.diff(np.eye(3)).T}),
    ]
    if quick:
        return rows

    expected = mg.fmri.group_test(maps, mask=mask, inference="tfce", n_permutations=shuffles, device=device)
    with mock.patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="2GB"):
        rows.append(row("TFCE within 2 GB", inference="tfce", repeats=1))
        limited = mg.fmri.group_test(maps, mask=mask, inference="tfce", n_permutations=shuffles, device=device)
    differing = sum(int((limited[name].data != expected[name].data).sum()) for name in expected)
    rows[-1]["note"] = f"{differing} values of the maps differ from those without a limit"

    fine = mask.repeat(2, axis=0).repeat(2, axis=1).repeat(2, axis=2)
    for subjects, grid in ((1000, mask), (SUBJECTS, fine)):
        large = study(subjects, grid)
        rows += [row("voxelwise", large, grid, repeats=1), row("TFCE", large, grid, repeats=1, inference="tfce")]
    return rows
