"""The tutorials' commands run as they are written, and find what their samples hold.

The two studies are generated with coarser voxels than a reader gets, to save time.
"""

import re
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.plugin.contributions.reader import get_reader
from napari_medgpu.samples import diffusion_study, study
from napari_medgpu.samples.tracts import bundles_at

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(name):
    blocks = re.findall(r"```sh\n(.*?)```", (TUTORIALS / f"{name}.md").read_text("utf-8"), re.DOTALL)
    for program, *words in map(shlex.split, "".join(blocks).replace("\\\n", " ").splitlines()):
        if program == "napari":
            assert all(get_reader(path)(path) for path in words[: words.index("--plugin")])
            continue
        assert program == "medgpu"
        with pytest.raises(SystemExit, match=r"^0$"):
            main(words)


def peaks(folder):
    return mg.load(folder).tables["clusters"][["x_mm", "y_mm", "z_mm"]].to_numpy()


def test_the_fmri_tutorial_finds_the_face_and_the_place_area(monkeypatch):
    monkeypatch.setattr(study, "write_study", partial(study.write_study, volumes=48, t1_mm=3.5, epi_mm=5.5))
    follow("fmri")
    assert np.linalg.norm(peaks("results/earlier/group-1")[0] - study.REGIONS["faces"]) < 13
    assert np.linalg.norm(peaks("results/group")[0] - study.REGIONS["houses"]) < 13
    assert Path("faces.pdf").read_bytes().startswith(b"%PDF")


def test_the_diffusion_tutorial_finds_the_damaged_tract(monkeypatch):
    coarse = partial(diffusion_study.write_diffusion_study, t1_mm=3.5, dwi_mm=5.5)
    monkeypatch.setattr(diffusion_study, "write_diffusion_study", coarse)
    follow("diffusion")
    found = peaks("results/group/dwi_param-fa")
    assert (found[:, 0] <= 0).all() and bundles_at(found[:1])[diffusion_study.DAMAGED][0] > 0
    assert not len(peaks("results/group/dwi_param-md"))
    ends = np.array([line[-1] - line[0] for line in mg.load("bundle/tracks.tck")])
    assert np.mean(abs(ends[:, 2]) > 80) > 0.3  # from the brainstem to the cortex


def test_the_heart_tutorial_finds_the_ejection_fraction():
    follow("heart")
    row = mg.load("followed").tables["ejection"].iloc[0]
    assert row["end_diastolic_ml"] == pytest.approx(4 / 3 * np.pi * 19 * 33 * 23 / 1000, rel=0.02)
    assert row["ejection_fraction_percent"] == pytest.approx(100 * (1 - 0.68 * 0.8 * 0.68), abs=3)
    curve = mg.figure("followed").axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata(), mg.load("followed").tables["volumes"][["time_s", "volume_ml"]])


def test_a_sample_is_not_written_among_other_files(capsys):
    Path("heart.nii.gz").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(["sample", "heart", "."])
    assert "not empty" in capsys.readouterr().err and Path("heart.nii.gz").read_text() == "mine"
