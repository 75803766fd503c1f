"""Every Python example in the manual runs, on tiny generated files of the names that it uses.

A page that needs more has a module of its name in `manual_inputs`, whose `write_inputs` may also give variables.
"""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

import napari_medgpu as mg
from napari_medgpu.core.gradients import fsl_to_scanner

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
GRID, AFFINE = (6, 16, 16), np.diag([-3.0, 3, 3, 1])
FEW = np.s_[:, 2:3, 4:6, 4:6]  # voxels with a diffusion signal


def write_diffusion(folder, rng):
    bvecs = rng.normal(size=(43, 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    for name, shell in (("one_shell", 1000), ("dwi", 2000)):
        bvals = np.repeat([0, 1000, shell], [3, 20, 20])
        signal = np.exp(-bvals * (bvecs**2 @ [1.5e-3, 0.4e-3, 0.4e-3]))[:, None, None, None]
        values = np.zeros((43, *GRID))
        values[FEW] = signal + rng.normal(0, 0.01, values[FEW].shape)
        scan = mg.Volume(values, AFFINE, gradients=mg.dmri.Gradients(bvals, bvecs))
        mg.save(scan if name == "dwi" else mg.Volume(scan.data, AFFINE), folder / f"{name}.nii.gz")
        if name == "one_shell":
            np.savetxt(folder / "grad.b", np.column_stack([bvecs @ fsl_to_scanner(AFFINE).T, bvals]))
    for name in ("bval", "bvec"):
        shutil.copy(folder / f"dwi.{name}", folder / f"{name}s")
    return {"array": scan.data[FEW], "bvals": bvals, "bvecs": bvecs}


@pytest.fixture
def names(tmp_path, monkeypatch, viewer):
    """Writes the files, and gives the variables that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    head = np.pad(np.ones((4, 12, 12)), ((1, 1), (2, 2), (2, 2)))
    images = {name: head * rng.uniform(50, 150, GRID) for name in ("t1", "t2", "other_t1", "other_t2")}
    images |= {"mask": head, "brain": head, "heart": rng.normal(1, 1, (10, *GRID))}
    images |= {"contrasts": rng.normal(1, 1, (10, *GRID)), "zmap": head * rng.normal(0, 3, GRID)}
    images["echoes"] = np.exp(-np.arange(10, 90, 10) / 60)[:, None, None, None] + rng.normal(0, 0.01, (8, *GRID))
    images |= {"T1w": images["t1"], "z": images["zmap"], "region": head}
    for name, values in images.items():
        mg.save(mg.Volume(values, AFFINE), f"{name}.nii.gz")
    bold = mg.Volume(10 * images["t1"] + rng.normal(20, 3, (60, *GRID)), AFFINE, tr=2, slice_times=np.arange(6) / 3)
    mg.save(bold, "bold.nii.gz")
    events = {"onset": [10, 40, 70, 100], "duration": 14, "trial_type": ["faces", "houses"] * 2}
    pandas.DataFrame(events).to_csv("events.tsv", sep="\t", index=False)
    people = {"group": ["patients", "controls"] * 5, "age": rng.integers(20, 60, 10)}
    pandas.DataFrame(people).to_csv("participants.tsv", sep="\t", index=False)
    layer = viewer.open("bold.nii.gz", plugin="napari-medgpu")[0]
    viewer._new_labels()
    viewer.layers[-1].data[0, 2:4] = 1
    given = {"mg": mg, "np": np, "viewer": viewer, "layer": layer, "maps": "contrasts.nii.gz", "__name__": "__main__"}
    given |= {"scan": images["t1"], "kernel": np.ones((3, 3, 3)), "series": bold, "bank": np.ones((2, 3, 3, 3, 3))}
    return given | write_diffusion(tmp_path, rng)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run_and_make_something(page, names, tmp_path):
    if (own := Path(__file__).with_name("manual_inputs") / Path(page).with_suffix(".py").name).exists():
        names |= runpy.run_path(str(own))["write_inputs"]() or {}
    before = set(names), set(tmp_path.rglob("*")), len(names["viewer"].layers)
    for block in PAGES[page]:
        code = compile(block, page, "exec")
        if "dask_jobqueue" in block:
            pytest.skip("needs a SLURM cluster")
        exec(code, names)
    assert (set(names) - {"__builtins__"}, set(tmp_path.rglob("*")), len(names["viewer"].layers)) != before
