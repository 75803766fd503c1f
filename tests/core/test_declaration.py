"""What an operator gets from its declaration, and that the package's own declarations are whole."""

import importlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.cli.operator_command import OperatorCommand
from napari_medgpu.core import catalogue
from napari_medgpu.core.markers import Between, Needs, Not
from napari_medgpu.core.operator import DECLARED, operator, operator_named
from napari_medgpu.core.types import Image
from napari_medgpu.io.results import outputs

VALUES = np.linspace(0, 1, 60, dtype=np.float32).reshape(3, 4, 5)
SOFT = np.clip((VALUES - 0.25) / 0.5 + 0.5, 0, 1)
OWN = [name for _, names in catalogue.COMMANDS.values() for name in names] + catalogue.WITHOUT_COMMAND


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.save(mg.Volume(VALUES, np.eye(4)), "scan.nii.gz")
    yield importlib.import_module("support.toy").threshold
    del DECLARED["toy.threshold"], sys.modules["support.toy"]


def medgpu(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def test_a_toy_operator_checks_and_records_its_options(toy, device):
    result = toy(VALUES, level=np.float32(0.25), edge="soft", width=0.5, device=device)
    np.testing.assert_allclose(result["marked"].data, SOFT, atol=1e-6)
    assert dict(result.settings) == {"level": 0.25, "edge": "soft", "width": 0.5}
    assert toy(VALUES, device=device).settings["width"] is None
    for options, message in [
        ({"edge": "sharp"}, "edge must be one of 'hard', 'soft', not 'sharp'"),
        ({"edge": "soft", "width": 0}, "width must be a number above 0"),
        ({"width": 0.5}, "width needs edge='soft'"),
    ]:
        with pytest.raises(mg.MedGPUError, match=message):
            toy(VALUES, **options)


def test_a_toy_operator_gets_its_command_and_its_saved_result(toy, capsys):
    assert medgpu("--help") == 0 and re.search(r"threshold +Mark the voxels above a level", capsys.readouterr().out)
    assert medgpu("threshold", "--help") == 0
    assert re.search(r"--level X +The value that a voxel must exceed. By default 0.5.", capsys.readouterr().out)
    assert medgpu("threshold", "scan.nii.gz", "-o", "out", "--width", "0.5") == 2
    assert "--width needs --edge soft" in capsys.readouterr().err
    assert medgpu("threshold", "scan.nii.gz", "-o", "out", "--level", "0.25", "--edge", "soft", "--width", "0.5") == 0
    saved = mg.load("out")
    np.testing.assert_allclose(saved["marked"].data, SOFT, atol=1e-6)
    assert saved.operator == "toy.threshold" and saved.settings["width"] == 0.5


def test_a_toy_operator_gets_its_panel_whose_settings_a_batch_runs(toy, qtbot):
    from napari.components import ViewerModel

    from napari_medgpu.plugin.forms.panel import Panel

    viewer = ViewerModel()
    mg.show(mg.load("scan.nii.gz"), viewer)
    panel = Panel(viewer, toy)
    assert list(panel.fields) == ["image", "level", "edge", "width", "mask", "device"]
    assert panel.fields["width"].native().isHidden() and "width" not in panel.script()
    panel.choose(level=0.25, edge="soft", width=0.5)
    assert not panel.fields["width"].native().isHidden()
    assert "mg.toy.threshold(" in panel.script() and "width=0.5" in panel.script()
    with qtbot.waitSignal(panel.finished):
        panel.run()
    np.testing.assert_allclose(mg.from_layer(viewer.layers["marked (scan)"]).data, SOFT, atol=1e-6)

    panel.export_settings(Path("settings.json"))
    assert medgpu("batch", "scan.nii.gz", "-o", "cohort", "--settings", "settings.json", "--device", "cpu") == 0
    np.testing.assert_allclose(mg.load(next(Path("cohort").rglob("*_marked.nii.gz"))).data, SOFT, atol=1e-6)


def test_a_toy_operator_is_a_step_of_a_chain(toy):
    from napari_medgpu.cli.batch_steps import steps_in
    from napari_medgpu.pipeline.chain import run_chain
    from napari_medgpu.pipeline.steps import chain_of

    chain = chain_of(steps_in("threshold --level 0.25, smooth @marked --fwhm 2"))
    result, _ = run_chain(mg.load("scan.nii.gz"), chain, "cpu")
    np.testing.assert_allclose(result["smoothed"].data, mg.filters.smooth(np.float32(VALUES > 0.25), 2), atol=1e-6)


@pytest.fixture
def shift():
    @operator("toy.shift", command="shift", image="shifted")
    def shift(
        image: Image,
        *,
        by: Annotated[float, Between(-1, 1)],
        gain: "Annotated[float, Between(1), Needs(by=Not(0))]" = 1.0,
    ):
        """Add a number to each voxel."""
        return image.with_data(image.data + gain * by)

    yield shift
    del DECLARED["toy.shift"]


def test_a_real_number_keeps_both_ends_of_its_range_and_can_be_a_condition(shift):
    scan = mg.Volume(VALUES, np.eye(4))
    np.testing.assert_allclose(shift(scan, by=-0.5, gain=2).data, VALUES - 1, atol=1e-6)
    for options, message in [
        ({"by": -2}, "by must be a number from -1 to 1"),
        ({"by": float("nan")}, "by must be a number from -1 to 1"),
        ({"by": 1, "gain": 0.5}, "gain must be a number of at least 1"),
        ({"by": 0, "gain": 2}, "gain does not go with by=0"),
    ]:
        with pytest.raises(mg.MedGPUError, match=message):
            shift(scan, **options)


def test_a_panels_script_names_a_required_keyword(shift, qtbot):
    from napari.components import ViewerModel

    from napari_medgpu.plugin.forms.panel import Panel

    viewer = ViewerModel()
    mg.show(mg.Volume(VALUES, np.eye(4)), viewer)
    panel = Panel(viewer, shift)
    panel.choose(by=-0.5)
    assert "    by=-0.5," in panel.script()


class Landmarks(list):
    """A new type of output."""


def test_a_new_type_of_output_needs_one_saver_and_one_maker_of_layers(toy, monkeypatch):
    from napari.components import ViewerModel

    from napari_medgpu.plugin.layers.layer_data import LayerData
    from napari_medgpu.plugin.layers.to_layers import output_layer

    def write(points, path):
        path.write_text(json.dumps(points))

    saver = outputs.Saver(Landmarks, ".points", write, lambda path: Landmarks(json.loads(path.read_text())))
    monkeypatch.setitem(outputs.SAVERS, "landmarks", saver)
    output_layer.register(Landmarks, lambda points, placement: LayerData(np.array(points), {}, "points"))
    result = replace(toy(VALUES), outputs={"peaks": Landmarks([[0, 1, 2], [2, 3, 4]])})
    mg.save(result, "out")
    mg.save(result, "out")
    viewer = ViewerModel()
    mg.show(mg.load("out"), viewer)
    assert viewer.layers["peaks (image)"].data.tolist() == [[0, 1, 2], [2, 3, 4]]

    Path("other").mkdir()
    Path("other/peaks.points").write_text("the user's own")
    with pytest.raises(mg.MedGPUError, match=r"peaks\.points, which no earlier result"):
        mg.save(result, "other")
    monkeypatch.delitem(outputs.SAVERS, "landmarks")
    with pytest.raises(mg.MedGPUError, match="type 'landmarks'"):
        mg.load("out")


def test_a_script_is_warned_of_an_option_that_a_command_would_refuse():
    result = mg.fmri.group_test(
        np.random.default_rng(0).normal(size=(8, 3, 4, 5)), tfce_convention="palm", device="cpu"
    )
    assert "tfce_convention had no effect" in result.warnings[-1] and result.settings["tfce_convention"] is None


@pytest.mark.parametrize("name", OWN)
def test_every_option_has_help_that_restates_no_default(name):
    operator = operator_named(name)
    assert {entry.arg_name for entry in operator.docstring.params} <= operator.options.keys()
    for option in operator.options.values():
        assert option.help, option.name
        assert not option.default_in_words or f"default {option.default_in_words}" not in option.help, option.name
    assert name in (catalogue.COMMANDS[operator.command][1] if operator.command else catalogue.WITHOUT_COMMAND)


@given(st.floats(0, 1e6), st.sampled_from(["auto", "rician"]), st.booleans(), st.sampled_from([2, 3, 4]))
def test_typed_flags_give_the_values_that_a_script_would(strength, noise, varying, dimensions):
    typed = {
        "--strength": repr(strength),
        "--noise": noise,
        "--varying/--even": varying,
        "--dimensions": str(dimensions),
    }
    operator, options = OperatorCommand("denoise").chosen(typed, 1)
    assert operator.name == "denoise.adaptive"
    assert options == {"strength": strength, "noise": noise, "varying": varying, "dimensions": dimensions}
