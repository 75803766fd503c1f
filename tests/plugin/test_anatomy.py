"""What is shown beneath a corrected map."""

import nibabel
import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.anatomy import templates
from napari_medgpu.core.volume import Header
from napari_medgpu.io.metadata.spaces import lies_in_mni_space

FSL = ((91, 109, 91), (-2, 2, 2), (90, -126, -72))
COARSE = ((10, 12, 10), (-18, 18, 18), (81, -117, -63))


def grid(shape, step, origin, code=2, degrees=0, name="grid", frames=()):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    affine = nibabel.affines.from_matvec([[1, 0, 0], [0, cos, -sin], [0, sin, cos]] @ np.diag(step), origin)
    values = np.random.default_rng(0).random((*frames, *shape[::-1]), np.float32)
    return mg.Volume(values, affine, name=name, header=Header(sform_code=code))


def show_test(viewer, code, name="maps"):
    return mg.show(mg.fmri.group_test(grid(*COARSE, code, name=name, frames=[6]), device="cpu"), viewer)


@pytest.mark.parametrize(
    ("place", "fits"),
    [
        (FSL, True),
        (((79, 95, 79), (-2, 2, 2), (78, -112, -70)), True),  # SPM
        (((97, 115, 97), (2, 2, 2), (-96.5, -132.5, -78.5)), True),  # fMRIPrep
        (((10, 10, 10), (2, 2, 2), (30, -20, 0), 4), True),  # a region, which says that it is in MNI space
        (((10, 10, 10), (2, 2, 2), (30, -20, 0)), False),
        ((*FSL, 3), False),  # Talairach
        ((*FSL, 4, 10), False),  # tilted
        ((FSL[0], (2, 2, 2), (0, 0, 0), 4), False),  # the origin was lost, but not the code
        ((FSL[0], (2, 2, 2), (-90, -108, -90), 1), False),  # a head in the middle of a scanner
    ],
)
def test_only_grids_in_mni_space_are_taken_for_it(place, fits):
    assert lies_in_mni_space(grid(*place)) == fits


def test_the_template_is_nilearns_is_opened_once_and_is_hidden_for_other_maps(viewer):
    datasets = pytest.importorskip("nilearn.datasets")
    show_test(viewer, 2, "native")
    assert "MNI template" not in viewer.layers and viewer.layers["t (native)"].visible
    show_test(viewer, 4)
    shown = show_test(viewer, 4)
    template, theirs = viewer.layers["MNI template"], datasets.load_mni152_template(resolution=1)
    assert list(viewer.layers)[4:] == [template, *shown]
    assert [layer.visible for layer in viewer.layers[4:]] == [True, False, False, False, True]
    np.testing.assert_array_equal(mg.from_layer(template).affine, theirs.affine)
    np.testing.assert_allclose(mg.from_layer(template).data[90].T / 255, theirs.dataobj[..., 90], atol=1e-6)
    show_test(viewer, 2, "native")
    assert not template.visible


def test_without_nilearn_the_result_is_shown_all_the_same(viewer, monkeypatch):
    templates.bundled.cache_clear()
    monkeypatch.setattr(templates, "find_spec", lambda name: None)
    assert show_test(viewer, 4) == list(viewer.layers)


def test_an_open_anatomy_comes_before_the_template_and_is_brought_over_other_layers(viewer):
    fine = ((20, 24, 20), (9, 9, 9), (-85, -120, -67))
    (scan,) = mg.show(grid(*fine, name="mean head"), viewer)
    scan.visible = False
    for other in [
        grid(*COARSE, name="sub-01"),
        grid(*fine, name="mask"),
        grid(*fine[:2], (200, 0, 0), name="T1 elsewhere"),
    ]:
        mg.show(other, viewer)
    shown = show_test(viewer, 4)
    assert list(viewer.layers)[3:] == [scan, *shown] and scan.visible
