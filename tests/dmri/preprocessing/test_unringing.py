"""Unringing, against MRtrix3 and against an edge whose ringing is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.dmri.preprocessing.unringing import Unringer


def unrung(slices, device):
    with compute.on(device) as backend:
        return backend.download(Unringer(backend, slices.shape[1:])(backend.upload(slices, np.float32)))


def ringing_bar(length):
    """The band-limited image of a bar from 8.3 to 23.6."""
    k = np.fft.fftfreq(length)
    return np.fft.ifft(15.3 * np.sinc(15.3 * k) * np.exp(-2j * np.pi * k * 15.95)).real


def test_equals_mrdegibbs(device, data):
    given = np.float32(mg.load(data("dmri/wholebrain/ortho.nii.gz")).data[0, 16:18])
    theirs = mg.load(data("tracts/reference/ortho_degibbs_k16-19_t0-1.nii.gz")).data[0, :2]
    assert np.std(unrung(given, device) - theirs) < 0.005 * np.std(theirs - given)


@pytest.mark.parametrize("length", [32, 33])
def test_flattens_the_ripples_beside_an_edge_and_keeps_the_edge(device, length):
    bar = ringing_bar(length)
    line = unrung(np.tile(bar, (1, 10, 1)), device)[0, 4]
    assert np.std(line[11:22]) < 0.5 * np.std(bar[11:22])
    assert line[10] - line[7] > 0.9


@settings(max_examples=10)
@given(rows=st.integers(9, 14), columns=st.integers(9, 14), level=st.floats(-100, 100))
def test_a_constant_is_kept_and_the_axes_are_treated_alike(rows, columns, level):
    np.testing.assert_allclose(unrung(np.full((1, rows, columns), level), "cpu"), level, atol=1e-3)
    image = np.random.default_rng(rows).random((1, rows, columns))
    difference = unrung(image, "cpu")[0].T - unrung(image.transpose(0, 2, 1), "cpu")[0]
    assert np.quantile(abs(difference), 0.95) < 1e-4


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_are_found_by_their_thickness(axis):
    bar = ringing_bar(32)
    stack = np.outer(bar, bar) * np.array([100, 300, 100, 300])[:, None, None]
    sizes = np.where(np.arange(3) == axis, 5.0, 2.0)[::-1]
    gradients = mg.dmri.Gradients([0, 1000], [[0, 0, 0], [1, 0, 0]])
    scan = mg.Volume(np.stack([np.moveaxis(stack, 0, axis)] * 2), np.diag([*sizes, 1]), gradients=gradients)
    found = mg.dmri.preprocess(scan, steps=["unring"], device="cpu")["dwi"].data[1]
    np.testing.assert_allclose(np.moveaxis(found, axis, 0), unrung(stack, "cpu"), atol=1)
