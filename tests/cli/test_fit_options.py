"""The options of `medgpu fit` that reach the general engine."""

import json
from pathlib import Path

import numpy as np
import pytest

import napari_medgpu as mg

TE = np.linspace(10, 200, 12)
MODEL = """
from sympy import exp
import napari_medgpu as mg
model = mg.dmri.Model("decay")
t2 = model.parameter("t2", 1, 3000, start=80, grid=[20, 40, 80, 160])
model.signal = model.s0 * exp(-model.per_measurement("te") / t2)
"""
LISTED = "fit decay.py echoes.nii -o out --constant te=" + ",".join(map(str, TE))


@pytest.fixture(autouse=True)
def _files(medgpu):
    Path("decay.py").write_text(MODEL)
    mg.save(700 * np.exp(-TE[:, None, None, None] / np.array([[[30, 70]]])), "echoes.nii")


def written(name):
    return mg.load(f"out/{name}.nii.gz").data.ravel()


def test_constants_come_as_a_list_or_a_file_and_parameters_are_bounded_or_fixed(medgpu):
    assert medgpu(f"{LISTED} --bound t2=50,").code == 0 and written("t2") == pytest.approx([50, 70], rel=1e-4)
    Path("te.txt").write_text("TE (ms)\n" + "\n".join(map(str, TE)))
    mg.save(np.array([[[30.0, 70]]]), "t2.nii")
    assert medgpu("fit decay.py echoes.nii -o out --constant te=te.txt --fix t2=t2.nii --keep predicted").code == 0
    assert written("predicted") == pytest.approx(mg.load("echoes.nii").data.ravel(), rel=1e-4)


def test_the_samplers_options_reach_it(medgpu):
    flags = "--mcmc --search none --start t2=50 --burn-in 7 --length 12 --thin 3 --prior t2=gamma,4,0.1 --keep samples"
    assert medgpu(f"{LISTED} {flags}").code == 0 and written("t2_samples").size == 2 * 4
    expected = {"method": "MCMC", "burn_in": 7, "start": {"t2": 50}, "priors": {"t2": ["gamma", 4, 0.1]}}
    assert json.loads(Path("out/result.json").read_text())["settings"].items() >= expected.items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fix t2", "Write NAME=VALUE"),
        ("--fix t2=3 --fix t2=4", "once for each name"),
        ("--fix t2=0,5", "t2 takes one number or a map"),
        ("--fix t2=absent.nii", "does not exist"),
        ("--bound t2=5", "Give two numbers"),
        ("--mcmc --prior t2=normal,1,2", "The prior of t2"),
    ],
)
def test_a_faulty_value_is_named(medgpu, flags, message):
    outcome = medgpu(f"{LISTED} {flags}")
    assert outcome.code == 2 and message in outcome.err and not Path("out").exists()
