"""The microstructure models and the gradient check, from the command and in a batch."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from dmri import microstructure_truth as brute
from dmri.test_orientation import TABLE, bundles
from dmri.truth import as_scan

import napari_medgpu as mg

SHELLS = brute.protocol([500, 1000, 2000, 3000, 6000], 20)
TIMING = {"big_delta": 0.022, "small_delta": 0.012}


def save_scan(name, **timing):
    density, _ = brute.watson(np.full(4, 5), brute.even_axes(4))
    signals = brute.magnitudes(brute.smt(SHELLS, np.full(4, 0.5), np.full(4, 2e-3), density), 0.02)
    table = mg.dmri.Gradients(SHELLS.bvals, SHELLS.bvecs, **timing)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    mg.save(mg.Volume(as_scan(signals), np.eye(4), gradients=table), name)


@pytest.mark.parametrize(("model", "name"), [("free-water", "fiso"), ("smt", "intra"), ("standard", "p_plus")])
def test_the_command_gives_what_the_script_gives(medgpu, model, name):
    save_scan("dwi.nii")
    mg.save(mg.Volume(np.linspace(0.01, 0.03, 4).reshape(1, 1, 4), np.eye(4)), "noise.nii")
    assert medgpu(f"fit {model} dwi.nii -o out --sigma noise.nii --device cpu").code == 0
    expected = mg.dmri.fit("dwi.nii", model, sigma="noise.nii", device="cpu")
    np.testing.assert_array_equal(mg.load("out")[name].data, expected[name].data)


def test_timings_come_from_a_flag_a_file_or_a_batchs_sidecar_and_stay_with_the_result(medgpu):
    save_scan("dwi.nii")
    assert "--big-delta" in medgpu("fit sandi dwi.nii -o out").err
    np.savetxt("delta.txt", np.full(len(SHELLS), 0.012))
    assert medgpu("fit sandi dwi.nii -o out --big-delta 22e-3 --small-delta delta.txt --device cpu").code == 0
    result = mg.load("out")
    assert (result.gradients.big_delta == 0.022).all()

    save_scan("bids/sub-01/dwi/sub-01_dwi.nii.gz", **TIMING)
    run = "smooth --fwhm 0.01, fit sandi --mask all"
    outcome = medgpu("batch", "bids", "-o", "batch", "--run", run, "--device", "cpu")
    assert outcome.code == 0, outcome.err
    (found,) = Path("batch").rglob("*_fsoma.nii.gz")
    np.testing.assert_allclose(mg.load(found).data, result["fsoma"].data, atol=0.02)


def test_shapes_let_a_table_with_vectors_of_0_be_read(medgpu):
    table = brute.protocol([1000, 2000, 1500], 20, shapes=[1, 1, 0])
    density, _ = brute.watson([5], brute.even_axes(1))
    signals = brute.smt(table, np.array([0.5]), np.array([2e-3]), density)
    mg.save(mg.Volume(as_scan(signals), np.eye(4), gradients=table), "dwi.nii")
    Path("dwi.json").unlink()
    assert "give b_delta" in medgpu("fit smt dwi.nii -o out").err
    np.savetxt("shapes.txt", table.b_delta[None])
    assert medgpu("fit smt dwi.nii -o out --b-delta shapes.txt --device cpu").code == 0
    assert mg.load("out")["intra"].data.item() == pytest.approx(0.5, abs=0.01)


def test_bedpostx_refuses_a_flipped_table_or_writes_the_corrected_one(medgpu):
    scan = replace(bundles(), gradients=None)
    Path("subject").mkdir()
    mg.save(scan, "subject/data.nii.gz")
    mg.save(mg.Volume((np.arange(32**3) < 3).reshape(32, 32, 32), scan.affine), "subject/nodif_brain_mask.nii.gz")
    np.savetxt("subject/bvals", TABLE.bvals[None])
    np.savetxt("subject/bvecs", (TABLE.bvecs * [1, -1, 1]).T)
    command = "bedpostx subject -n 1 -model 1 -b 10 -j 10 -s 5 --device cpu"
    assert "by (x, -y, z)" in medgpu(command).err
    assert not Path("subject.bedpostX").exists()
    assert medgpu(f"{command} --gradient-check correct").code == 0
    np.testing.assert_allclose(np.loadtxt("subject.bedpostX/bvecs").T, TABLE.bvecs, atol=1e-8)
    assert "(x, -y, z)" in json.loads(Path("subject.bedpostX/settings.json").read_text())["gradient_change"]
