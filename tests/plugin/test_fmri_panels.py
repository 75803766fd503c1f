"""The preprocessing and subject panels, used as a researcher would."""

import numpy as np
import pandas
import pytest
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.fmri.subject.design import Recipe, Timing, design_from_events
from napari_medgpu.plugin.layers.run_history import events_beside
from napari_medgpu.plugin.panels import PreprocessPanel, SubjectPanel
from napari_medgpu.samples import task_run

BLOCKS = "rest 10, faces 10, rest 10, houses 10"
AFFINE = np.diag([3.0, 3, 3, 1])
VOLUMES, ACTIVE, JUMP = 60, (6, 8, 6), 20
ONSETS = {"faces": [10, 50, 90], "houses": [30, 70, 110]}


def design_of(events, volumes=VOLUMES, start=0.0):
    return design_from_events([Timing("run", volumes, 2.0, start)], events, "faces", Recipe())[0].matrix


def run_of(seed=0, shift=0):
    """A textured head with a spot that answers faces. It moves to the right by `shift` voxels at volume `JUMP`."""
    z, y, x = np.ogrid[-6:6, -8:8, -8:8]
    texture = ndimage.gaussian_filter(np.random.default_rng(9).normal(size=(12, 16, 16)), 1)
    head = 1000 * (1 + texture) * ndimage.gaussian_filter(1.0 * (z**2 / 16 + y**2 / 36 + x**2 / 25 < 1), 0.7)
    data = head + np.random.default_rng(seed).normal(0, 3, (VOLUMES, *head.shape))
    data[(slice(None), *ACTIVE)] += 40 * design_of(BLOCKS)[:, 0]
    data[JUMP:] = np.roll(data[JUMP:], shift, axis=-1)
    return mg.Volume(data.astype(np.float32), AFFINE, tr=2, name="run")


@pytest.fixture
def panel(qtbot, viewer):
    panel = SubjectPanel(viewer)
    qtbot.addWidget(panel)
    panel.show()
    panel.choose(device="cpu", n_permutations=100)
    return panel


@pytest.fixture
def settle(qtbot, panel):
    parts = (panel, panel.preview, panel.findings, panel.course.voxel)
    return lambda: qtbot.waitUntil(lambda: not any(part.busy for part in parts), timeout=240_000)


def check_script(panel, viewer):
    assert panel.result is not None, panel.report.plain_text
    names = {"viewer": viewer}
    exec(panel.script(), names)
    for name, volume in panel.result.items():
        np.testing.assert_array_equal(names["result"][name], volume)


def test_a_later_run_is_aligned_with_the_file_of_the_first(viewer, run, tmp_path):
    first = run_of()
    mg.save(first, tmp_path / "run-1.nii")
    mg.show(first.with_data(np.roll(run_of(seed=1).data[:4], 1, axis=-1)), viewer)
    panel = PreprocessPanel(viewer)
    for wrong in ("-1", "1.5", tmp_path / "absent.nii"):
        assert (
            run(panel, steps=["motion"], reference=wrong) is None
            and "reference must be" in panel.report.plain_text.lower()
        )
    table = run(panel, reference=tmp_path / "run-1.nii", device="cpu").tables["motion"]
    np.testing.assert_allclose(table["trans_x"], 3, atol=0.2)
    check_script(panel, viewer)


def test_from_a_raw_run_to_a_map_with_its_motion_as_confounds(viewer, panel, settle, run):
    mg.show(run_of(shift=1), viewer)
    first = PreprocessPanel(viewer)
    assert "no slice times" in first.hint.plain_text
    run(first, slice_order="ascending", reference=0, device="cpu")
    assert not first.hint.plain_text
    panel.choose(bold=viewer.layers["bold (run)"])
    assert "smoothed by 6\xa0mm" in panel.caution.plain_text and panel.caution.isVisible()

    first.test_button.click()
    table = run(first).tables["motion"]
    check_script(first, viewer)
    curves = {name: curve.getData()[1] for name, curve in first.motion.curves.items()}
    np.testing.assert_allclose(curves["trans_x"], 3 * (np.arange(VOLUMES) >= JUMP), atol=0.2)
    np.testing.assert_allclose(curves["rot_z"], np.degrees(table["rot_z"]))
    assert f"in volume {JUMP}. It is over 0.5\xa0mm in 1 of 60" in first.motion.report.plain_text
    first.motion.picked.emit(JUMP)
    assert viewer.dims.current_step[0] == JUMP

    assert not panel.caution.plain_text and panel.confounds.motion.isVisible()
    panel.confounds.motion.click()
    result = run(panel, events=BLOCKS, contrast="faces - houses", mask="auto", fwhm=0)
    check_script(panel, viewer)
    assert result.settings["start_time"][0] > 0.9
    np.testing.assert_allclose(result.tables["design"]["trans_x"], table["trans_x"] - table["trans_x"].mean())
    assert result["p_fwe"].data[ACTIVE] <= 0.05
    assert [layer.name for layer in viewer.layers if layer.visible][-2:] == ["bold (run)", "significant t (run)"]

    run(first, steps=["detrend"])
    assert "not corrected" in first.motion.report.plain_text
    assert run(panel) is None and "Untick motion" in panel.report.plain_text


def test_events_of_each_kind_give_the_same_design_as_they_are_typed(viewer, panel, settle, tmp_path):
    mg.show(run_of(), viewer)
    rows = [(onset, 10, name) for name, onsets in ONSETS.items() for onset in onsets]
    pandas.DataFrame(rows, columns=["onset", "duration", "trial_type"]).to_csv(tmp_path / "a=b; c.tsv", sep="\t")
    for name, onsets in ONSETS.items():
        np.savetxt(tmp_path / f"{name}.txt", [(onset, 10, 1) for onset in onsets])
    faces, houses = tmp_path / "faces.txt", tmp_path / "houses.txt"
    for events in (BLOCKS.replace(",", ";"), tmp_path / "a=b; c.tsv", [faces, houses], f"faces={faces}; {houses}"):
        panel.choose(events=events, contrast="faces")
        settle()
        assert panel.preview.report.plain_text == "60 volumes, 6 columns."
        np.testing.assert_allclose(panel.preview.picture.design.matrix, design_of(BLOCKS))
    picture = panel.preview.picture
    assert not picture.grab().isNull() and picture.describe(0, 0) == "faces = 0 in volume 0"
    assert picture.describe(1e4, picture.height() - 1) == "constant = 1 in volume 59"
    panel.choose(contrast="cats")
    settle()
    assert "houses" in panel.preview.report.plain_text and not picture.isVisible()


def test_several_files_find_their_events_and_a_voxel_is_plotted_through_all(viewer, panel, settle, run, tmp_path):
    files = [tmp_path / f"run-{number}_bold.nii" for number in (1, 2)]
    for number, path in enumerate(files, 1):
        mg.save(run_of(number), path)
        events = {"onset": ONSETS["faces"], "duration": 10, "trial_type": "faces"}
        pandas.DataFrame(events).to_csv(tmp_path / f"run-{number}_events.tsv", sep="\t", index=False)
    result = run(panel, bold=files, fwhm=0)
    check_script(panel, viewer)
    assert result.summary["runs"] == 2 and "run-2_events.tsv" in panel.script()
    layer, plot = panel.findings.layer, panel.course.voxel
    plot.pick(layer.data_to_world(np.unravel_index(np.nanargmax(layer.data), layer.data.shape)))
    settle()
    np.testing.assert_allclose(plot.line.getData()[1], 40 * np.tile(design_of(BLOCKS)[:, 0], 2), atol=3)
    panel.course.adjusted.click()
    settle()
    measured = np.concatenate([run_of(number).data[(slice(None), *ACTIVE)] for number in (1, 2)])
    gains = np.repeat(result.settings["run_factors"], VOLUMES)
    np.testing.assert_allclose(plot.dots.getData(), (2 * np.arange(2 * VOLUMES), measured * gains))

    panel.choose(bold=files[:1])
    assert panel.events.value(None) == str(tmp_path / "run-1_events.tsv")
    panel.choose(events=BLOCKS, bold=files)
    assert panel.events.value(None) == BLOCKS


def test_other_tests_are_shown_beside_the_linear_model_and_follow_its_level(viewer, panel, settle, run):
    def tiles():
        boxes = viewer.canvas.grid.iter_viewboxes(viewer.layers)
        return [[viewer.layers[index].name for index in indices] for _, indices in boxes if indices]

    volume, beside = run_of(), panel.comparison.beside
    mg.show(volume, viewer)
    result = run(panel, events=BLOCKS, contrast="faces", noise_model="ar")
    before = [(layer, layer.visible) for layer in viewer.layers]
    beside.setCurrentText("FDR")
    assert tiles() == [["run", "significant t (run)"], ["run copy", "FDR (run)"]]
    panel.findings.level.setValue(0.2)
    passed = result["p_parametric_fdr"].data <= 0.2
    np.testing.assert_array_equal(np.isfinite(mg.from_layer(viewer.layers["FDR (run)"])), passed)
    least = result["z"].data[passed].min()
    assert f"FDR: {passed.sum()}\xa0voxels, z\xa0≥\xa0{least:.3g}" in panel.comparison.table.plain_text

    beside.setCurrentText("restricted CCA")
    settle()
    assert tiles()[1] == ["run copy", "restricted CCA (run)"]
    other = mg.fmri.subject_test(volume, BLOCKS, "faces", statistic="rcca", n_permutations=100, device="cpu")
    expected = np.where(other["p_fwe"].data <= np.float32(0.2), other["correlation"].data, np.nan)
    np.testing.assert_array_equal(mg.from_layer(viewer.layers["restricted CCA (run)"]), expected)
    beside.setCurrentText("nothing")
    assert [(layer, layer.visible) for layer in viewer.layers] == before and not viewer.canvas.grid.enabled

    plain = run(panel, mask="all", scaling="none", null_model="ar4", as_is=True)
    check_script(panel, viewer)
    assert plain.summary["voxels"] == volume.data[0].size > 2 * result.summary["voxels"]
    assert [plain.settings[name] for name in ("scaling", "null_model", "as_is")] == ["none", "ar4", True]

    run(panel, statistic="rcca")
    check_script(panel, viewer)
    panel.findings.methods_button.click()
    assert "clipboard" in panel.findings.note.plain_text


def test_the_sample_brings_its_design(viewer, panel, settle):
    viewer.open_sample("napari-medgpu", "task")
    settle()
    sample = task_run()
    true = design_of(sample.events, 120, max(sample.bold.slice_times) / 2)
    np.testing.assert_allclose(panel.preview.picture.design.matrix, true, atol=1e-6)
    assert panel.fields["mask"].value(None) is None and panel.fields["n_permutations"].value(None) == 100


def test_events_are_found_higher_up_in_a_bids_tree(tmp_path):
    run = tmp_path / "sub-01/func/sub-01_task-x_bold.nii.gz"
    run.parent.mkdir(parents=True)
    for task in "xy":
        (tmp_path / f"task-{task}_events.tsv").touch()
    assert events_beside([run]) == {"events": [str(tmp_path / "task-x_events.tsv")]}
    assert not events_beside([run, run.with_name("sub-01_task-z_bold.nii.gz")])
