"""The Follow labels panel shows the volumes of a disc that shrinks and grows again."""

import numpy as np
import pytest
from napari.layers import Labels

import napari_medgpu as mg
from napari_medgpu.plugin import panels

pytestmark = pytest.mark.usefixtures("qapp")

RADII = np.array([12, 11, 10, 11])
AFFINE = np.diag([2.0, 2, 5, 1])
TRUE_ML = np.pi * (2 * RADII - 1) ** 2 * 5 / 1000


@pytest.fixture
def panel(viewer, run):
    beat = np.stack([np.clip(size - np.hypot(*np.ogrid[-20:21, -20:21]), 0, 1)[None] for size in RADII])
    mg.show(mg.Volume(beat.astype(np.float32), AFFINE, tr=0.25, name="beat"), viewer)
    viewer.add_labels(
        (beat[0] > 0.5).astype(np.uint8),
        name="drawn",
        affine=viewer.layers["beat"].affine.affine_matrix[1:, 1:],
        scale=viewer.layers["beat"].scale[1:],
        translate=viewer.layers["beat"].translate[1:],
    )
    made = panels.FollowPanel(viewer)
    assert run(made, frame=0, cycle=True, device="cpu") is not None, made.report.plain_text
    return made


def test_it_plots_the_volumes_lists_the_fraction_and_goes_to_a_frame(viewer, panel):
    page = panel.volumes
    (curve,) = page.plot.listDataItems()
    np.testing.assert_allclose(curve.yData, TRUE_ML, rtol=0.06)
    table = page.ejection.model()
    assert float(table.index(0, 4).data()) == pytest.approx(100 * (1 - TRUE_ML[2] / TRUE_ML[0]), abs=4)
    assert not viewer.layers["drawn"].visible
    page.picked.emit(2)
    assert viewer.dims.current_step[0] == page.frame_line.value() == 2


def test_a_labels_readout_holds_only_what_is_true_of_every_frame(viewer, panel):
    (followed,) = (layer for layer in viewer.layers if isinstance(layer, Labels) and layer.ndim == 4)
    assert "volume_ml" not in followed.features
    assert followed.features["end_systolic_frame"].tolist() == [2]


def test_its_figure_is_the_curve_or_the_labels_in_view(qtbot, panel):
    dialog = panel.make_figure()
    qtbot.waitUntil(lambda: not dialog.busy, timeout=60_000)
    subject = dialog.subject
    curve = mg.figure(subject.source, **subject.arguments(dialog.layout_choice.currentData())).axes[0].lines[0]
    np.testing.assert_allclose(curve.get_ydata(), TRUE_ML, rtol=0.06)
    assert any(axes.images for axes in mg.figure(subject.source, **subject.arguments("row")).axes)
    dialog.close()
