"""Single-subject permutation tests, with no mask. No other tool has the test, so nilearn's one fit stands beside it."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import nibabel
import numpy as np
import pandas

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, on_all_cores, peer, seconds, side_by_side


def scan(shape: tuple[int, ...], voxel_mm: float, tr: float) -> tuple[mg.Volume, pandas.DataFrame]:
    data = noise(shape)
    data += 100
    events = pandas.DataFrame({"onset": np.arange(20, shape[0] * tr, 40), "duration": 20, "trial_type": "task"})
    return mg.Volume(data, np.diag([voxel_mm] * 3 + [1]), tr=tr), events


def _nilearn(bold: mg.Volume, events: pandas.DataFrame, permutations: int) -> Row:
    if not (first_level := peer("nilearn.glm.first_level")):
        return {}
    model = first_level.FirstLevelModel(
        t_r=bold.tr, mask_img=False, smoothing_fwhm=6, noise_model="ols", drift_model="polynomial", drift_order=3
    )
    image = nibabel.Nifti1Image(bold.data.T, bold.affine)
    once = side_by_side(lambda: model.fit(image, events).compute_contrast("task"))
    return {"peer": on_all_cores("nilearn's smoothing and fit, as often"), "peer_seconds": once * permutations}


def run(device: str, quick: bool) -> Iterator[Row]:
    on_cpu = device == "cpu"
    bold, events = scan((200, 22, 64, 64), 3.0, 2.0)
    count = 100 if on_cpu or quick else 10_000
    jobs: dict[str, dict[str, Any]] = {
        "t": {},
        "t with clusters and TFCE": {"inference": ("extent", "mass", "tfce")},
        "t, prewhitened": {"noise_model": "ar"},
        "restricted CCA, 2D basis": {"statistic": "rcca", "fwhm": 8},
        "restricted CCA, 3D basis": {"statistic": "rcca", "fwhm": 8, "basis": "3d", "n_permutations": count // 10},
    }
    for name, options in jobs.items():
        options = {"n_permutations": count, "device": device} | options
        test, own = partial(mg.fmri.subject_test, bold, events, **options), options["n_permutations"]
        row: Any = measure(test, repeats=1 if options.keys() - {"n_permutations", "device"} or on_cpu else 3)
        set_up = seconds(partial(test, n_permutations=1))
        note = f"{set_up:.2g} s, and {1000 * (row['seconds'] - set_up) / (own - 1):.3g} ms a permutation"
        row |= _nilearn(bold, events, own) if name == "t" else {}
        yield {"job": f"One subject, 64x64x22x200, {own:,} permutations: {name}", "note": note, **row}
    if not quick:
        bold, events = scan((1200, 72, 90, 104), 2.0, 0.72)
        count = 20 if on_cpu else 200
        test = partial(mg.fmri.subject_test, bold, events, fwhm=4, device=device)
        with mock.patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="4GB"):
            _, set_up, total = (seconds(partial(test, n_permutations=n)) for n in (2, 1, count))
        yield {
            "job": f"One subject, 104x90x72x1200, {count:,} permutations: t, within 4 GB",
            "seconds": total,
            "note": f"{set_up:.2g} s, and {1000 * (total - set_up) / (count - 1):.3g} ms a permutation",
        }
