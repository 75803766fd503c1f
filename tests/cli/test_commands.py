"""The `medgpu` command, as a user runs it."""

import inspect
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest
import typer
from scipy import stats
from support.commands import app

import napari_medgpu as mg

AFFINE = np.array([[-2.0, 0, 0, 30], [0, 2, 0, -40], [0, 0, 3, -10], [0, 0, 0, 1]])


@pytest.fixture
def scan(tmp_path):
    values = np.random.default_rng(0).normal(0.5, 1, (9, 8, 7, 6)).astype(np.float32)
    image = nibabel.Nifti1Image(values, AFFINE)
    image.header.set_zooms((2, 2, 3, 0.8))
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(tmp_path / "scan.nii.gz")
    return values


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--noise rician --strength 1.5 --refine", {"noise": "rician", "strength": 1.5, "refine": True}),
        ("--no-refine --per-frame", {"refine": False, "per_frame": True}),
        ("--noise poisson --fourth-axis channels", {"noise": "poisson", "fourth_axis": "channels"}),
        ("--method monomial --dimensions 2 --sigma 2", {"method": "monomial", "dimensions": 2, "sigma": 2}),
        ("--correlated --even --mask left.nii", {"correlated": True, "varying": False, "mask": "left.nii"}),
        (
            "--white --varying --noise-region left.nii",
            {"correlated": False, "varying": True, "noise_region": "left.nii"},
        ),
    ],
)
def test_denoise_does_what_the_function_does(medgpu, flags, options):
    counts = np.random.default_rng(0).poisson(np.linspace(2, 40, 30), (5, 8, 20, 30)).astype(np.int16)
    mg.save(mg.Volume(counts, AFFINE), "counts.nii")
    mg.save(mg.Volume(np.indices(counts.shape[1:], np.uint8)[2] // 10 % 2, AFFINE), "left.nii")
    code, out, _ = medgpu("denoise", "counts.nii", "clean.nii.gz", *flags.split(), "--device", "cpu")
    assert code == 0 and f"noise: {options.get('noise', 'gaussian').capitalize()}" in out
    expected = mg.denoise.adaptive("counts.nii", device="cpu", **options).data
    np.testing.assert_array_equal(mg.load("clean.nii.gz").data, expected)
    assert not np.allclose(expected, mg.denoise.adaptive("counts.nii", device="cpu").data, atol=0.01)


def test_denoise_warns_of_fmri_once_and_writes_nothing_if_it_fails(medgpu, scan):
    mg.save(mg.load("scan.nii.gz"), "bold.nii")
    code, _, err = medgpu("denoise", "bold.nii", "clean.nii", "--dimensions", "4", "--device", "cpu")
    assert code == 0 and err.count("looks like fMRI") == 1
    code, _, err = medgpu("denoise", "bold.nii", "counts.nii", "--dimensions", "4", "--noise", "poisson")
    assert code == 2 and err.index("looks like fMRI") < err.index("negative values")
    assert not list(Path().glob("*counts*"))


def test_denoise_keeps_the_grid_and_the_tr(medgpu, scan, real_device):
    code, out, _ = medgpu("denoise", "scan.nii.gz", "new/clean.nii", "--fourth-axis", "cyclic", "--device", real_device)
    image = nibabel.load("new/clean.nii")
    assert code == 0 and f"s on {real_device}" in out
    assert float(re.search(r"sigma: (.*)", out)[1]) == pytest.approx(1, rel=0.2)
    assert image.shape == scan.shape and image.get_fdata().std() < 0.5
    np.testing.assert_allclose(image.affine, AFFINE)
    assert image.header.get_zooms()[3] == pytest.approx(0.8)


def test_group_writes_maps_a_table_and_its_settings(medgpu, scan, real_device, tmp_path):
    for number in range(6):
        nibabel.Nifti1Image(scan[..., number], AFFINE).to_filename(f"subject {number}.nii")
    code, *_ = medgpu(
        "group",
        *sorted(tmp_path.glob("subject*")),
        "-o",
        "out",
        "-n",
        50,
        "--seed",
        4,
        "--two-sided",
        "--device",
        real_device,
    )
    assert code == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "t.nii.gz",
        "p_fwe.nii.gz",
        "effect.nii.gz",
        "p_uncorrected.nii.gz",
        "p_fdr.nii.gz",
        "null.tsv",
        "clusters.tsv",
        "cluster_labels.nii.gz",
        "design_variables.tsv",
        "subject_values.tsv",
        "voxel_values.npz",
        "design.tsv",
        "result.json",
    }
    np.testing.assert_allclose(
        nibabel.load("out/t.nii.gz").get_fdata(), stats.ttest_1samp(scan, 0, axis=3).statistic, atol=1e-4
    )
    assert len(pandas.read_csv("out/null.tsv", sep="\t")) == 50
    description = json.loads((tmp_path / "out/result.json").read_text())
    assert description["format"] == 1 and description["device"].startswith(real_device)
    assert description["settings"].items() >= {"n_permutations": 50, "two_sided": True, "seed": 4}.items()


def test_fit_finds_the_sidecars_or_takes_the_files_named(medgpu, real_device):
    vectors = np.random.default_rng(0).normal(size=(21, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    bvals = np.array([0] + [1000] * 20)
    decay = 500 * np.exp(-bvals * (vectors**2 @ [0.3e-3, 1.5e-3, 0.3e-3]))
    nibabel.Nifti1Image(np.tile(decay, (2, 2, 2, 1)), AFFINE).to_filename("dwi.nii")
    np.savetxt("b", bvals)
    np.savetxt("g", vectors)
    assert (
        medgpu("fit", "tensor", "dwi.nii", "-o", "named", "--bvals", "b", "--bvecs", "g", "--device", real_device)[0]
        == 0
    )
    np.savetxt("dwi.bval", bvals[None])
    np.savetxt("dwi.bvec", vectors.T)
    assert medgpu("fit", "tensor", "dwi.nii", "-o", "found", "--device", real_device)[0] == 0
    for folder in ("named", "found"):
        np.testing.assert_allclose(nibabel.load(f"{folder}/md.nii.gz").get_fdata(), 0.7e-3, rtol=1e-4)
        np.testing.assert_allclose(
            abs(nibabel.load(f"{folder}/direction.nii.gz").get_fdata()[0, 0, 0]), [0, 1, 0], atol=1e-4
        )
    Path("mine.py").write_text(
        "import sympy, napari_medgpu as mg\nmodel = mg.dmri.Model('mine')\n"
        "model.signal = model.s0 * sympy.exp(-model.b * model.parameter('d', 0, 3e-3))"
    )
    assert medgpu("fit", "mine.py", "dwi.nii", "-o", "mine", "--mcmc", "--device", real_device)[0] == 0
    mean, spread = (nibabel.load(f"mine/{name}.nii.gz").get_fdata() for name in ("d", "d_sd"))
    assert (abs(mean - np.log(500 / decay[1:].mean()) / 1000) < spread).all() and (spread < 0.5e-3).all()
    np.savetxt("b", bvals[:-1])
    np.savetxt("g", vectors[:-1])
    code, _, err = medgpu("fit", "tensor", "dwi.nii", "-o", "short", "--bvals", "b", "--bvecs", "g")
    assert code == 2 and "20" in err and "21" in err


def test_cluster_writes_labels(medgpu, real_device):
    values = np.arange(24, dtype=np.int16).reshape(2, 3, 4) // 8
    nibabel.Nifti1Image(values * 100, AFFINE).to_filename("t1.nii")
    assert medgpu("cluster", "t1.nii", "-k", 2, "--mask", "t1.nii", "-o", "out", "--device", real_device)[0] == 0
    labels = nibabel.load("out/labels.nii.gz")
    np.testing.assert_array_equal(labels.dataobj, values)
    assert labels.header.get_intent()[0] == "label"
    assert pandas.read_csv("out/clusters.tsv", sep="\t")["volume_mm3"].tolist() == pytest.approx([96, 96])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("denoise gone.nii out.nii", "gone.nii does not exist"),
        ("denoise scan.nii.gz out.txt", "End it with .nii.gz"),
        ("denoise scan.nii.gz ./scan.nii.gz", "is an input"),
        ("denoise scan.nii.gz scan.nii.gz/out.nii", "is a file"),
        ("denoise scan.nii.gz out.nii --method median", "method must be"),
        ("denoise scan.nii.gz out.nii --device tpu", "device must be"),
        ("denoise scan.nii.gz out.nii --device cuda:99", "Cannot use cuda:99"),
        ("group scan.nii.gz -o scan.nii.gz", "is a file"),
        ("group scan.nii.gz -o out -n 0", "n_permutations must be"),
        ("group t.nii.gz -o .", "is an input"),
        ("group scan.nii.gz -o out --cluster-threshold 3", "needs --clusters"),
        ("group scan.nii.gz -o out --tfce-convention palm", "needs --tfce"),
        ("group scan.nii.gz -o out --formula age", "needs a table"),
        ("group scan.nii.gz -o out --design gone.tsv", "Cannot read gone.tsv"),
        ("group scan.nii.gz -o out --design t.nii.gz", "no small table"),
        ("group scan.nii.gz -o out --contrast age", "unknown name 'age'"),
        ("fit tensor scan.nii.gz -o out", "gradient"),
        ("fit spline scan.nii.gz -o out", "tensor"),
        ("fit tensor scan.nii.gz -o out --bvals b", "go together"),
        ("cluster scan.nii.gz -k 9999 -o out", "k is 9999"),
    ],
)
def test_a_fault_is_one_line_and_changes_no_file(medgpu, scan, tmp_path, command, message):
    (tmp_path / "t.nii.gz").write_bytes((tmp_path / "scan.nii.gz").read_bytes())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = medgpu(*command.split())
    assert code == 2 and err.startswith("error: ") and err.count("\n") == 1 and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("denoise", [mg.denoise.adaptive]),
        ("preprocess", [mg.fmri.preprocess]),
        ("subject", [mg.fmri.subject_test]),
        ("group", [mg.fmri.group_test]),
        ("fit", [mg.dmri.fit]),
        ("cluster", [mg.cluster.sweep, mg.cluster.kmeans, mg.cluster.tissues]),
    ],
)
def test_the_defaults_in_the_help_are_those_of_the_operators(name, operators):
    defaults = {key: item.default for one in operators for key, item in inspect.signature(one).parameters.items()}
    stated = {
        option.name: found[1]
        for option in typer.main.get_command(app).commands[name].params
        if (found := re.search(r"By default (\S+)\.( |$)", option.help or "")) and found[1] != "all"
        if defaults.get(option.name) is not None and option.name != "components"
    }
    assert stated and stated == {key: str(defaults[key]).removesuffix(".0").replace("True", "on") for key in stated}


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_the_help_gives_every_option_and_its_whole_text_on_a_narrow_terminal(name, medgpu, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    code, out, _ = medgpu(name, "--help")
    assert code == 0 and max(map(len, out.splitlines())) <= 80 and not re.search("<[a-z]", out)
    for option in typer.main.get_command(app).commands[name].params:
        if not option.hidden:
            assert "".join(option.help.split()) in "".join(out.split())
            assert all(flag in out for flag in option.opts if flag.startswith("-"))


def test_doctor_names_the_device_the_reason_and_the_budget(medgpu, device, monkeypatch):
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "2GB")
    code, out, _ = medgpu("doctor", "--device", device)
    assert code == 0 and re.search(f"Device: {device}.*, because .+", out) and "2 GB, from MEDGPU_MEMORY_LIMIT" in out


def test_help_loads_nothing_heavy():
    lines = (
        "import sys, napari_medgpu.cli as cli",
        "try: cli.main(['-h'])",
        "finally: print(*sys.modules, file=sys.stderr)",
    )
    script = "\n".join(lines)
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "doctor" in ran.stdout and not {"numpy", "napari", "numba"} & set(ran.stderr.split())


@pytest.mark.parametrize("wrapped", [False, True])
def test_ctrl_c_ends_a_command_quietly(medgpu, scan, monkeypatch, tmp_path, wrapped):
    def interrupted(*arguments, **options):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            if wrapped:
                raise SystemError("from compiled code") from error
            raise

    monkeypatch.setattr("napari_medgpu.stats.group.operator.analyse", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert medgpu("group", "scan.nii.gz", "-o", "out") == (130, "", "")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not (tmp_path / "out").exists()


def test_a_test_without_tfce_leaves_no_earlier_tfce_map(medgpu, scan, tmp_path):
    assert medgpu("group", "scan.nii.gz", "-o", "out", "--tfce")[2] == ""
    code, _, err = medgpu("group", "scan.nii.gz", "-o", "out")
    assert code == 0 and "earlier analysis" in err and "tfce, tfce_p_fwe" in err
    assert (tmp_path / "out" / "t.nii.gz").exists() and not list(tmp_path.rglob("tfce*"))
