"""The panels, from a file on disk to saved layers and scripts."""

import inspect
import threading
from pathlib import Path

import nibabel
import npe2
import numpy as np
import pytest
from napari.layers import Labels
from qtpy.QtWidgets import QApplication
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.plugin import panels
from napari_medgpu.plugin.panels import (
    ClusterPanel,
    DenoisePanel,
    DiffusionPanel,
    GroupPanel,
    PreprocessPanel,
    SubjectPanel,
)

pytestmark = pytest.mark.usefixtures("qapp")

PANELS = {
    DenoisePanel: mg.denoise.adaptive,
    PreprocessPanel: mg.fmri.preprocess,
    SubjectPanel: mg.fmri.subject_test,
    GroupPanel: mg.fmri.group_test,
    DiffusionPanel: mg.dmri.fit,
    ClusterPanel: mg.cluster.parcels,
}
NOISE = np.random.default_rng(0).normal(1, 1, (6, 7, 8, 9)).astype(np.float32)


def kmeans_panel(viewer):
    panel = ClusterPanel(viewer)
    panel.choose(method="kmeans")
    return panel


def copied_script(panel):
    QApplication.clipboard().clear()
    panel.script_button.click()
    while panel._copying.busy:
        QApplication.processEvents()
    return QApplication.clipboard().text()


def execute(script, **names):
    exec(script, names)
    return names["result"]


@pytest.fixture
def check_outcome(viewer, open_scan, tmp_path):
    """Checks that a run's layers lie over their scan, survive saving, and come from its script too."""

    def check(panel, source, device, shown=()):
        result, scan = panel.result, viewer.layers[0]
        assert result is not None, panel.report.plain_text
        assert (device == "cpu") == result.device.startswith("cpu") and result.device in panel.report.plain_text
        script = copied_script(panel)
        assert "from_layer" not in script
        again = execute(script)
        layers = {
            name: next(layer for layer in viewer.layers if layer.name.startswith(f"{name} ("))
            for name in shown or result
        }
        assert any(layer.visible for layer in layers.values())
        written = dict(zip(viewer.layers, viewer.layers.save(str(tmp_path), plugin="napari-medgpu"), strict=True))
        for name, layer in layers.items():
            np.testing.assert_allclose(layer.extent.world[:, -3:], scan.extent.world[:, -3:])
            np.testing.assert_array_equal(again if isinstance(again, mg.Volume) else again[name], result[name])
            saved = nibabel.load(written[layer])
            np.testing.assert_array_equal(saved.dataobj, result[name].data.T)
            np.testing.assert_allclose(saved.affine, nibabel.load(source).affine, atol=1e-5)
            if result.maps[name].kind != "direction":
                reloaded = open_scan(written[layer])
                assert type(reloaded) is type(layer)
                np.testing.assert_array_equal(reloaded.data, layer.data)
                np.testing.assert_allclose(reloaded.extent.world, layer.extent.world, atol=1e-3)

    return check


def test_denoising_a_real_series(data, viewer, open_scan, run, check_outcome, real_device):
    path = data("files/nifti/functional.nii")
    scan, panel = open_scan(path), DenoisePanel(viewer)
    run(panel, sigma=40, dimensions=4, device=real_device)
    check_outcome(panel, path, real_device)
    denoised = viewer.layers["denoised (functional)"]
    assert denoised.data.std(axis=0).mean() < 0.8 * scan.data.std(axis=0).mean()
    assert np.corrcoef(denoised.data.ravel(), scan.data.ravel())[0, 1] > 0.98
    assert (denoised.contrast_limits, mg.from_layer(denoised).tr) == (scan.contrast_limits, 2)


def test_a_group_test_of_real_maps_opened_as_a_stack(
    data, viewer, open_scan, run, check_outcome, real_device, tmp_path
):
    folder = data("fmri/group_pain21")
    files = sorted(folder.glob("pain_*_beta.nii.gz"))
    open_scan(files, stack=True).save(str(tmp_path / "in" / "pain.nii"))
    viewer.layers.clear()
    scan, panel = open_scan(tmp_path / "in" / "pain.nii"), GroupPanel(viewer)
    run(panel, mask=open_scan(folder / "mask.nii.gz"), n_permutations=500, device=real_device)
    check_outcome(panel, files[0], real_device, ["t", "p_fwe", "effect"])
    expected = stats.ttest_1samp(scan.data.astype(float), 0).statistic * scan.data.all(axis=0)  # some lack a corner
    np.testing.assert_allclose(viewer.layers["t (pain)"].data, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", ["tensor", "noddi"])
def test_fitting_a_real_diffusion_scan(model, data, viewer, open_scan, run, check_outcome, real_device, tmp_path):
    path = data("files/dwi/small_101D.nii.gz")
    open_scan(path)
    panel = DiffusionPanel(viewer)
    for name in run(panel, model=model, device=real_device):
        panel.results.map.setCurrentText(name)
    panel.results.vectors.click()
    check_outcome(panel, path, real_device)
    assert viewer.layers[f"direction (small_101D, {model})"].rgb
    lines = mg.load(tmp_path / f"direction_vectors_small_101D_{model}.nii.gz")
    np.testing.assert_array_equal(lines, panel.result["direction"])


def test_clustering_a_real_anatomy(data, viewer, open_scan, run, check_outcome, real_device):
    path = data("files/nifti/anatomical.nii")
    scan, panel = open_scan(path), kmeans_panel(viewer)
    run(panel, k=2, device=real_device)
    run(panel, k=3)
    assert len(viewer.layers) == 2
    check_outcome(panel, path, real_device)
    labels = viewer.layers["labels (anatomical)"]
    classes = [scan.data[labels.data == label] for label in (1, 2, 3)]
    assert classes[0].max() < classes[1].min() < classes[1].max() < classes[2].min()
    assert labels.features["voxels"].tolist() == [len(values) for values in classes]


@pytest.mark.parametrize(("kind", "function"), PANELS.items())
def test_defaults_are_those_of_the_public_function(kind, function, viewer):
    scan, panel = viewer.add_image(NOISE), kind(viewer)
    parameters = inspect.signature(function).parameters
    optional = [name for name in panel.fields if parameters[name].default is not inspect.Parameter.empty]
    assert {name: panel.fields[name].value(scan) for name in optional} == {
        name: parameters[name].default for name in optional
    }
    for_scripts = {"progress", "client", "init", "method", "preprocess"}
    assert parameters.keys() - panel.fields.keys() <= for_scripts


@pytest.mark.parametrize("kind", [*PANELS, panels.LightPanel, panels.RealTimePanel])
def test_a_panel_fits_a_laptop_whatever_its_layers_are_called(kind, viewer, run, fits_a_laptop):
    viewer.add_image(np.full((1, 9), np.nan), name="long" * 80)
    panel = kind(viewer)
    assert run(panel) is None and isinstance(panel.error, mg.MedGPUError)
    assert not panel.fields["device"].native().isVisibleTo(panel)
    fits_a_laptop(panel)


def test_the_manifest_offers_each_panel_in_the_layers_menu():
    manager = npe2.PluginManager.instance()
    offered = manager.get_manifest("napari-medgpu").contributions
    assert (
        {widget.get_callable() for widget in offered.widgets}
        == {getattr(panels, name) for name in panels.__all__}
        >= set(PANELS)
    )
    assert {item.command for menu in offered.menus.values() for item in menu} == {w.command for w in offered.widgets}


def test_a_mask_painted_on_one_frame_of_an_oblique_series(viewer, write_scan, open_scan, oblique, run, real_device):
    scan = open_scan(write_scan(NOISE, oblique, "it's.nii", tr=2))
    viewer._new_labels()
    mask, panel = viewer.layers[-1], GroupPanel(viewer)
    mask.name = '"]); raise SystemExit #\n'
    assert run(panel, mask=mask, device=real_device) is None and "is empty" in panel.report.plain_text
    mask.data[4][scan.data[0] > 1] = 1
    result = run(panel)
    np.testing.assert_array_equal(result["t"].data.T != 0, NOISE[..., 0] > 1)
    np.testing.assert_array_equal(execute(copied_script(panel), viewer=viewer)["p_fwe"], result["p_fwe"])


@pytest.mark.parametrize("change", ["values", "position", "file"])
def test_a_script_reads_the_layer_once_it_differs_from_its_file(change, viewer, write_scan, open_scan, oblique, run):
    path = write_scan(NOISE, oblique, "scan.nii")
    scan, panel = open_scan(path), kmeans_panel(viewer)
    assert f"mg.load({str(path)!r})" in copied_script(panel)
    if change == "values":
        scan.data[0, 0] = 50
    elif change == "position":
        scan.translate += 3
    else:
        Path(write_scan(-NOISE, oblique, "other.nii")).replace(path)
    result, again = run(panel), execute(copied_script(panel), viewer=viewer)
    np.testing.assert_array_equal(again["labels"], result["labels"])
    np.testing.assert_array_equal(again["labels"].affine, result["labels"].affine)
    assert "mg.load" not in copied_script(panel)


def test_a_plain_2d_array_is_clustered_and_a_script_updates_the_same_layer(viewer, run, real_device):
    scan = viewer.add_image(np.where(NOISE[0, 0] > 1, 10.0, 0), scale=(2, 3), translate=(5, 5))
    panel = kmeans_panel(viewer)
    run(panel, k=2, device=real_device)
    labels = viewer.layers[-1]
    assert isinstance(labels, Labels)
    assert mg.show(execute(copied_script(panel), viewer=viewer), viewer) == [labels]
    np.testing.assert_array_equal(labels.data, 1 + (scan.data > 0))
    np.testing.assert_array_equal(labels.extent.world, scan.extent.world)


def test_gradient_files_are_chosen_for_a_plain_array(viewer, run, tmp_path, real_device):
    bvecs = np.random.default_rng(0).normal(size=(13, 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    bvals = np.array([0] + [1000] * 12)
    signal = np.exp(-bvals * (bvecs**2 @ [0.3e-3, 1.7e-3, 0.3e-3]))
    for name, table in {"b.bval": bvals, "b.bvec": bvecs.T, "short.bval": bvals[1:], "short.bvec": bvecs[1:].T}.items():
        np.savetxt(tmp_path / name, table)
    viewer.add_image(np.tile(signal[:, None, None, None], (2, 5, 6)), name="dwi")
    panel = DiffusionPanel(viewer)
    for files, message in [
        (("", ""), "has no gradients"),
        ((tmp_path / "b.bval", ""), "Give both"),
        ((tmp_path / "short.bval", tmp_path / "short.bvec"), "12 entries, but dwi has 13"),
    ]:
        assert run(panel, gradients=files) is None and message in panel.report.plain_text
    run(panel, gradients=(tmp_path / "b.bval", tmp_path / "b.bvec"), device=real_device)
    assert viewer.layers["direction (dwi, tensor)"].data[0, 0, 0].tolist() == [0, 255, 0]
    np.testing.assert_allclose(execute(copied_script(panel), viewer=viewer)["fa"], 0.799, atol=1e-3)


def test_wrong_inputs_get_their_remedy_in_place(viewer, run, oblique):
    (series,) = mg.show(mg.Volume(NOISE, oblique, name="series"), viewer)
    (other,) = mg.show(mg.Volume(NOISE[0], np.eye(4), name="other"), viewer)
    panel = GroupPanel(viewer)
    assert panel.fields["maps"].widget.value is series
    for choices, message in [
        ({"maps": other}, "other is 3D"),
        ({"maps": series, "mask": other}, "not on the grid of series"),
        ({"mask": None, "device": "cuda:99"}, "Cannot use cuda:99"),
    ]:
        assert run(panel, **choices) is None and message in panel.report.plain_text
    assert len(viewer.layers) == 2


def test_a_script_updates_the_layer_of_its_own_scan_among_scans_of_one_name(
    viewer, write_scan, open_scan, oblique, run, tmp_path
):
    scans = []
    for subject in (0, 1):
        (tmp_path / str(subject)).mkdir()
        scans.append(open_scan(write_scan(NOISE[..., subject], oblique, f"{subject}/t1.nii.gz")))
    for panel, argument in ((kmeans_panel(viewer), "data"), (DenoisePanel(viewer), "image")):
        made = []
        for scan in scans:
            run(panel, **{argument: scan})
            made.append(viewer.layers[-1])
        first = made[0].data.copy()
        assert mg.show(execute(copied_script(panel)), viewer) == made[1:]
        np.testing.assert_array_equal(made[0].data, first)
    assert made[1].contrast_limits == scans[1].contrast_limits


def test_filtered_scans_of_one_name_and_grid_get_a_layer_each(viewer, write_scan, oblique, tmp_path):
    (tmp_path / "other").mkdir()
    for frame, name in enumerate(("t1.nii", "other/t1.nii")):
        mg.show(mg.denoise.adaptive(write_scan(NOISE[..., frame], oblique, name)), viewer)
    assert [layer.name for layer in viewer.layers] == ["denoised (t1)", "denoised (t1) [1]"]


def test_a_mask_drawn_on_a_plain_array_reopens_where_it_was(viewer, open_scan, run, tmp_path):
    image, mask = viewer.add_image(NOISE[0], rgb=False), viewer.add_labels((NOISE[1] > 1).astype(np.uint8))
    mask.save(str(tmp_path / "mask.nii.gz"), plugin="napari-medgpu")
    again = open_scan(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(again.data, mask.data)
    np.testing.assert_array_equal(again.extent.world, mask.extent.world)
    np.testing.assert_array_equal(run(kmeans_panel(viewer), data=image, mask=again)["labels"].data > 0, mask.data)


def test_undo_after_a_new_run_leaves_the_new_labels_alone(viewer, run):
    panel, image = kmeans_panel(viewer), viewer.add_image(NOISE[0], rgb=False)
    run(panel, data=image, k=2)
    viewer.layers[-1].paint((3, 3, 3), 9)
    result = run(panel, k=5)
    viewer.layers[-1].undo()
    np.testing.assert_array_equal(viewer.layers[-1].data, result["labels"].data)


def test_copying_the_script_of_a_slow_file_leaves_the_window_free(
    viewer, write_scan, open_scan, oblique, qtbot, monkeypatch
):
    open_scan(write_scan(NOISE, oblique))
    panel, arrived = DenoisePanel(viewer), threading.Event()
    monkeypatch.setattr("napari_medgpu.plugin.forms.script.load", lambda path: arrived.wait(30) and mg.load(path))
    QApplication.clipboard().clear()
    panel.script_button.click()
    assert QApplication.clipboard().text() == ""
    arrived.set()
    qtbot.waitUntil(lambda: "mg.load" in QApplication.clipboard().text())
