import json

import numpy as np
import pytest
from qtpy.QtWidgets import QFileDialog
from support.cohorts import read_image, write_dwi, write_image

from napari_medgpu.pipeline import task
from napari_medgpu.pipeline.plan import job_for
from napari_medgpu.pipeline.scans import Scan
from napari_medgpu.pipeline.settings import read_settings
from napari_medgpu.pipeline.steps import chain_of
from napari_medgpu.plugin import panels


@pytest.fixture
def exported(qtbot, tmp_path, monkeypatch):
    """Presses Export settings, and gives the options that a batch would run with, or else the error."""
    path = tmp_path / "settings.json"
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path), ""))

    def press(panel, **values):
        qtbot.addWidget(panel)
        panel.choose(**values)
        panel.export_button.click()
        return str(panel.error) if panel.error else dict(chain_of(read_settings(path))[0].options)

    return press


def test_a_batch_gives_another_subject_what_the_panel_would(viewer, open_scan, exported, run, tmp_path):
    layers = []
    for n in (1, 2):
        start = tmp_path / f"sub-{n}" / "dwi" / f"sub-{n}"
        mask = (np.arange(120) < 30 * n).reshape(6, 5, 4).astype(np.uint8)
        files = write_dwi(f"{start}_dwi.nii.gz", n * 4e-4, noise=5), write_image(f"{start}_mask.nii.gz", mask)
        layers.append([open_scan(file) for file in files])
    panel = panels.DiffusionPanel(viewer)
    options = exported(panel, dwi=layers[0][0], mask=layers[0][1], model="tensor")
    assert options == {"model": "tensor", "mask": "{folder}/{base}_mask.nii.gz"}
    job = job_for(Scan(str(files[0])), chain_of(read_settings(tmp_path / "settings.json")), tmp_path / "out")
    assert task.process(job, "cpu").row["voxels"] == 60
    expected = run(panel, dwi=layers[1][0], mask=layers[1][1], device="cpu")["fa"].data
    np.testing.assert_array_equal(read_image(tmp_path / "out/sub-2/dwi/sub-2_fa.nii.gz").T, expected)

    layers[1][1].data[0, 0, 0] ^= 1
    assert "is in no file, or has changed" in exported(panel)


@pytest.mark.parametrize(
    ("panel", "values", "expected"),
    [
        (panels.DenoisePanel, {"strength": 0.5, "device": "cpu"}, {"strength": 0.5}),
        (panels.PreprocessPanel, {"steps": ["motion"], "fwhm": 3}, {"steps": ["motion"]}),
        (panels.SubjectPanel, {"events": "a 10, b 10", "mask": "auto"}, {"events": "a 10, b 10"}),
        (panels.ClusterPanel, {"method": "sweep", "k": range(2, 7, 2)}, {"k": [2, 4, 6]}),
        (panels.ClusterPanel, {"method": "tissues", "k": 4}, {"k": 4}),
        (
            panels.DiffusionPanel,
            {"model": "noddi", "fixed": {"fiso": 0}, "bounds": {"ndi": (0.1, None)}},
            {"model": "noddi", "fixed": {"fiso": 0}, "bounds": {"ndi": [0.1, None]}},
        ),
    ],
)
def test_each_panel_exports_what_was_changed(viewer, exported, panel, values, expected):
    assert exported(panel(viewer), **values) == expected


def test_each_runs_own_events_are_left_for_the_batch_to_find(viewer, exported, tmp_path):
    runs, events, confounds = (
        [tmp_path / f"sub-1_run-{n}_{end}" for n in (1, 2)] for end in ("bold.nii", "events.tsv", "fd.tsv")
    )
    for path in runs:
        write_image(path, np.ones((4, 4, 4, 30), np.float32), tr=2)
    for path in (*events, *confounds):
        path.write_text("onset\tduration\n10\t10\n")
    options = exported(panels.SubjectPanel(viewer), bold=runs, events=events, confounds=confounds)
    assert options == {"confounds": "{folder}/{base}_fd.tsv"}


def test_a_mask_that_the_panel_made_is_made_for_each_scan(viewer, open_scan, exported, qtbot, tmp_path):
    open_scan(write_dwi(tmp_path / "dwi.nii"))
    panel = panels.DiffusionPanel(viewer)
    panel.make_mask()
    qtbot.waitUntil(lambda: not panel.busy, timeout=60_000)
    assert exported(panel, model="tensor")["mask"] == "auto"
    assert json.loads((tmp_path / "settings.json").read_text())["format"] == 1


def test_a_group_test_is_of_no_one_scan(viewer, qtbot):
    qtbot.addWidget(panel := panels.GroupPanel(viewer))
    assert panel.export_button.isHidden()
