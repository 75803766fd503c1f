"""The Study panel, on the tiny generated study."""

import numpy as np
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QPushButton
from support.tiny_study import analysed

import napari_medgpu as mg
from napari_medgpu.plugin.contributions import sample_data
from napari_medgpu.plugin.layers.anatomy import TEMPLATE_KEY
from napari_medgpu.plugin.panels import StudyPanel


@pytest.fixture
def tiny(tmp_path_factory, tmp_path):
    return analysed(tmp_path_factory.getbasetemp())[0].copy(tmp_path)


@pytest.fixture
def panel(viewer, tiny):
    made = StudyPanel(viewer)
    made.choose(bids=str(tiny.bids), output=str(tiny.output), **tiny.options)
    return made


def states(panel):
    return [item.text(1) for item in panel.subjects.items_by_label.values()]


def test_a_folder_is_listed_before_any_run(panel, qtbot, tiny, fits_a_laptop):
    qtbot.waitUntil(lambda: not panel.is_reading)
    assert "3 subjects, 3 runs" in panel.found.plain_text
    assert "Conditions: faces, houses" in panel.found.plain_text
    assert panel.subjects.items_by_label["02"].child(1).text(0) == "preprocessing task-localiser"
    fits_a_laptop(panel)
    panel.choose(contrast="faces - cars")
    qtbot.waitUntil(lambda: not panel.is_reading)
    assert "cars" in panel.found.plain_text


def test_unticking_a_subject_tests_the_group_again_and_a_click_opens_its_checks(panel, qtbot, run, viewer, tiny):
    assert run(panel).summary["subjects"] == 3
    assert states(panel) == ["done"] * 3
    layers = len(viewer.layers)
    for label, state in ("01", Qt.CheckState.Unchecked), ("01", Qt.CheckState.Checked), ("02", Qt.CheckState.Unchecked):
        panel.subjects.items_by_label[label].setCheckState(0, state)  # faster than the tests end
    qtbot.waitUntil(lambda: not panel.busy, timeout=120_000)
    assert panel.error is None
    assert states(panel) == ["done", "left out", "done"]
    others = [mg.load(tiny.only(f"sub-{label}/func/*effect_statmap.nii.gz")).data for label in ("01", "03")]
    effect = panel.result["effect"].data
    np.testing.assert_allclose(effect[effect != 0], np.mean(others, axis=0)[effect != 0], atol=1e-4)
    assert np.array_equal(mg.load(tiny.output / "group")["effect"].data, effect)
    assert len(viewer.layers) == layers
    assert "exclude=['02']" in panel.script()

    for label in ("01", "03"):
        panel.subjects.itemClicked.emit(panel.subjects.items_by_label[label], 0)
        panel.open_checks(label)
        qtbot.waitUntil(lambda: not panel.is_reading, timeout=60_000)
    names = [layer.name for layer in viewer.layers if layer.name.startswith("sub-")]
    assert "sub-03 T1" in names
    assert "sub-03_task-localiser mask" in names
    assert all(name.startswith("sub-03") for name in names)
    in_view = [layer.name for layer in viewer.layers if layer.visible]
    assert in_view[-3:] == ["sub-03 T1", "sub-03_task-localiser mean", "sub-03 T1 edges"]  # over the group's map


@pytest.mark.parametrize("name", ["bids", "output"])
def test_the_folders_can_be_browsed_for(viewer, monkeypatch, tmp_path, name):
    panel = StudyPanel(viewer)
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    (browse,) = panel.fields[name].widget.native.parent().findChildren(QPushButton)
    browse.click()
    assert panel.fields[name].path() == str(tmp_path)


def test_the_group_map_lies_over_the_template_and_not_a_subjects_raw_t1(panel, run, viewer, tiny):
    (raw,) = mg.show(mg.load(tiny.bids / "sub-01/anat/sub-01_T1w.nii.gz"), viewer)
    raw.visible = False
    run(panel)
    assert not raw.visible
    assert any(layer.visible and TEMPLATE_KEY in layer.metadata for layer in viewer.layers)


def test_a_failed_subject_is_marked_and_the_rest_go_on(panel, run, tiny):
    next(tiny.bids.glob("sub-03/func/*events.tsv")).unlink()
    assert run(panel).summary["subjects"] == 2
    assert states(panel) == ["done", "done", "failed"]
    assert "no events.tsv" in panel.report.plain_text


def test_the_sample_fills_in_the_panel(viewer, run, monkeypatch, tmp_path_factory):
    panel = StudyPanel(viewer)
    assert run(panel) is None
    assert "No dataset" in panel.report.plain_text
    bids = analysed(tmp_path_factory.getbasetemp())[0].bids
    monkeypatch.setattr(sample_data, "write_study", lambda _: bids)
    for values, settings, _ in sample_data.study():
        viewer.add_image(values, **settings)
    assert panel.fields["bids"].path() == str(bids)
    assert "contrast='faces - houses'" in panel.script()
