"""Templates by name. Downloads are mocked."""

import io
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest

import napari_medgpu as mg

SPACE = "MNI152NLin6Asym"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_the_bundled_template_knows_its_space_and_needs_no_nilearn_import():
    code = "import sys, napari_medgpu as mg; print(mg.anatomy.template('MNI').known.space, 'nilearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["MNI152NLin2009aSym", "False"]


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(mg.MedGPUError, match=f"'talairach'.*{SPACE}"):
        mg.anatomy.template("talairach")


def test_another_template_is_downloaded_once_and_loses_its_skull(home, tmp_path, monkeypatch):
    inside = np.arange(24).reshape(2, 3, 4) % 2
    mg.save(mg.Volume(np.full(inside.shape, 7, np.int16), np.eye(4)), tmp_path / "T1w.nii.gz")
    mg.save(mg.Volume(inside.astype(np.uint8), np.eye(4)), tmp_path / "mask.nii.gz")
    asked = []

    def serve(address, timeout):
        asked.append(address)
        return (tmp_path / address.rpartition("_")[2]).open("rb")

    monkeypatch.setattr(urllib.request, "urlopen", serve)
    for name in SPACE, SPACE.lower():
        brain = mg.anatomy.template(name)
        assert brain.known.space == SPACE and np.array_equal(brain.data, 7 * inside)
    assert len(asked) == 2 and asked[0].endswith(f"/tpl-{SPACE}/tpl-{SPACE}_res-01_T1w.nii.gz")


@pytest.mark.parametrize("reply", [None, b"<html>Sign in</html>", b"\x1f\x8b\x08\x00"])
def test_a_failed_download_names_the_remedy_and_leaves_no_file(home, monkeypatch, reply):
    def serve(address, timeout):
        if reply is None:
            raise urllib.error.URLError("no route")
        return io.BytesIO(reply)

    monkeypatch.setattr(urllib.request, "urlopen", serve)
    with pytest.raises(mg.MedGPUError, match=f"{SPACE} is not on this computer.*save https.*use mni"):
        mg.anatomy.template(SPACE)
    assert not home.exists()
