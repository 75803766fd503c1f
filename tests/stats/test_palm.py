"""PALM's exhaustive nulls and p maps, on the first maps of a real study."""

import numpy as np
import pytest
from scipy import stats

import napari_medgpu as mg

Z_THRESHOLD = stats.t.isf(stats.norm.sf(3.1), 6)
RUNS = {
    "two10": (10, {}, ["vox"]),
    "fl6": (6, {}, ["vox"]),
    "one7": (7, {"inference": "extent", "cluster_threshold": Z_THRESHOLD}, ["vox", "clustere"]),
    "one6tfce": (6, {"inference": "tfce", "tfce_convention": "palm"}, ["vox", "tfce"]),
}
NAMES = {
    "vox": ("voxel", "t", "p_fwe"),
    "clustere": ("extent", "extent", "extent_p_fwe"),
    "tfce": ("tfce", "tfce", "tfce_p_fwe"),
}


@pytest.mark.parametrize("run", RUNS)
def test_reproduces_palm(real_device, data, run):
    subjects, options, kinds = RUNS[run]
    scan, mask = (mg.load(data(f"fmri/group_emoreg/{name}.nii.gz")) for name in ("contrasts_30", "brain_mask"))
    model = (
        []
        if run.startswith("one")
        else [data(f"fmri/designs/palm/{run}_{part}.csv") for part in ("design", "contrast")]
    )
    result = mg.fmri.group_test(
        mg.Volume(scan.data[:subjects], scan.affine),
        *model,
        mask=mask,
        **options,
        variance_groups="pooled",
        device=real_device,
    )
    inside, palm = mask.data > 0, data("fmri/reference/palm")
    for kind in kinds:
        column, score, p = NAMES[kind]
        null = result.tables["null"][column]
        null = stats.norm.isf(stats.t.sf(null, result.summary["df"])) if kind == "vox" else null
        reference = np.sort(np.loadtxt(palm / f"{run}_{kind}_tstat_max.csv"))
        error = np.abs(np.sort(null) - reference) / np.maximum(reference, 1)
        print(f"{run} {kind}: null within {error.max():.1e}")
        np.testing.assert_allclose(np.sort(null), reference, rtol=1e-4 if kind == "tfce" else 1e-6)
        expected = mg.load(palm / f"{run}_{kind}_tstat.nii.gz").data[inside]
        np.testing.assert_allclose(result[score].data[inside], expected, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(
            result[p].data[inside], mg.load(palm / f"{run}_{kind}_tstat_fwep.nii.gz").data[inside]
        )
