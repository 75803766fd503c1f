"""Distortion correction, against a simulated scanner that moves each voxel's signal by a planted field."""

import json
import math

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support.commands import app
from support.emulator import EmulatedBackend
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.core.gradients import Gradients
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.register.distortion.columns import Columns, SevenPoint

SHAPE = (17, 33, 26)
AFFINE = np.diag([-5.0, 5, 6, 1])
READOUT = 0.04
GIVEN = {"phase_direction": "j", "readout_time": READOUT}
Z, Y, X = np.ix_(*(np.linspace(-1, 1, length) for length in SHAPE))
INSIDE = (Z / 0.85) ** 2 + (Y / 0.7) ** 2 + (X / 0.8) ** 2 < 1
HZ = 55 * np.exp(-(Z**2 + (Y - 0.3) ** 2 + X**2) / 0.3) - 20 * X - 15 + 0 * Y


def head(seed=0):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 1.3)
    return ndimage.gaussian_filter(np.where(texture > 0, 900.0, 400) * INSIDE, 0.7)


def distorted(image, shifts):
    """Each voxel's signal is spread evenly between the places to which its two faces move."""
    faces = np.arange(SHAPE[1] + 1) - 0.5
    out = np.empty(SHAPE, np.float32)
    for z, x in np.ndindex(SHAPE[0], SHAPE[2]):
        moved = faces + np.interp(faces, np.arange(SHAPE[1]), shifts[z, :, x])
        out[z, :, x] = np.diff(np.interp(faces, moved, np.append(0, image[z, :, x].cumsum())))
    return out + np.random.default_rng(int(abs(shifts.sum()))).normal(0, 3, SHAPE).astype(np.float32)


HEAD = head()
FORWARD = mg.Volume(distorted(HEAD, HZ * READOUT), AFFINE, name="up")
REVERSE = mg.Volume(distorted(HEAD, -HZ * READOUT), AFFINE, name="down")
FIELD = mg.Volume(HZ, AFFINE, name="map")


def rms(values):
    return np.sqrt(np.mean(np.square(values)[INSIDE]))


def written(folder, name, volume, **sidecar):
    path = folder / f"{name}.nii"
    nibabel.save(nibabel.Nifti1Image(np.asarray(volume, np.float32).T, volume.affine), path)
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return path


def restored(volume, orientation):
    """The same image with its axes stored in another order."""
    image = nibabel.Nifti1Image(volume.data.T, volume.affine).as_reoriented(np.array(orientation))
    return mg.Volume(np.asarray(image.dataobj).T, image.affine)


@pytest.fixture(scope="module")
def on_cpu():
    return mg.register.unwarp(FORWARD, reverse=REVERSE, device="cpu", **GIVEN)


def test_a_pair_gives_the_planted_field_and_the_true_image(real_device, on_cpu):
    result = mg.register.unwarp(FORWARD, reverse=REVERSE, device=real_device, **GIVEN)
    assert rms(result["field"].data - HZ) < 0.08 * rms(HZ)
    assert rms(result["corrected"].data - HEAD) < 0.2 * rms(FORWARD.data - HEAD)
    assert result.summary["correlation_before"] < 0.8 < 0.98 < result.summary["correlation"]
    assert result.maps["field"].unit == "Hz" and not result.warnings
    assert rms(result["field"].data - on_cpu["field"].data) < 0.3


def test_the_result_does_not_depend_on_the_threads(on_cpu, monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "3")
    monkeypatch.setattr("napari_medgpu.register.distortion.columns._VOXELS_PER_TASK", 6000)
    again = mg.register.unwarp(FORWARD, reverse=REVERSE, device="cpu", **GIVEN)
    np.testing.assert_array_equal(again["corrected"].data, on_cpu["corrected"].data)


def test_movement_another_readout_and_another_gain_are_allowed_for(real_device, tmp_path):
    moved = [ndimage.shift(values, (0.3, 0, -0.4), mode="nearest") for values in (HEAD, HZ)]
    reverse = mg.Volume(3 * distorted(moved[0], -moved[1] * READOUT / 2), AFFINE)
    result = mg.register.unwarp(
        written(tmp_path, "up", FORWARD, PhaseEncodingDirection="j", TotalReadoutTime=READOUT),
        reverse=written(tmp_path, "down", reverse, EffectiveEchoSpacing=READOUT / 64, ReconMatrixPE=33),
        device=real_device,
    )
    assert rms(result["field"].data - HZ) < 0.15 * rms(HZ)
    assert result.summary["movement_mm"] == pytest.approx(math.hypot(0.3 * 6, 0.4 * 5), abs=0.3)


@pytest.mark.parametrize(
    ("orientation", "direction"),
    [([[0, 1], [1, -1], [2, 1]], "j-"), ([[1, 1], [0, 1], [2, -1]], "i"), ([[0, -1], [2, -1], [1, 1]], "k-")],
)
def test_the_direction_names_an_axis_of_the_stored_array(on_cpu, orientation, direction):
    scan = restored(FORWARD, orientation)
    result = mg.register.unwarp(scan, reverse=REVERSE, phase_direction=direction, readout_time=READOUT, device="cpu")
    assert result.settings["reverse_direction"] == "j-"
    assert rms(result["field"].data_on_grid_of(FORWARD) - on_cpu["field"].data) < 0.3
    points = np.array([[-60.0, 90, 50], [-40, 70, 40]])
    np.testing.assert_allclose(result.transform.points(points), on_cpu.transform.points(points), atol=0.1)


def test_a_run_is_corrected_frame_by_frame_and_keeps_what_is_known(device):
    gains = np.array([1, 2, 0.5], np.float32)[:, None, None, None]
    run = mg.Volume(FORWARD.data * gains, AFFINE, tr=2.0)
    result = mg.register.unwarp(run, fieldmap=FIELD, fieldmap_unit="Hz", device=device, **GIVEN)
    corrected = result["corrected"]
    for frame in corrected.data / gains:
        assert rms(frame - HEAD) < 0.2 * rms(FORWARD.data - HEAD)
    np.testing.assert_allclose(result["field"].data, HZ, atol=1e-3)
    assert corrected.tr == 2.0 and [step.action for step in corrected.history] == ["unwarped"]


def test_only_the_unweighted_frames_of_a_diffusion_scan_are_fitted(on_cpu):
    frames = np.stack([head(1), head(2), FORWARD.data]).astype(np.float32)
    scan = mg.Volume(frames, AFFINE, gradients=Gradients([1000, 1000, 5], np.eye(3)))
    result = mg.register.unwarp(scan, reverse=REVERSE, device="cpu", **GIVEN)
    np.testing.assert_array_equal(result["field"].data, on_cpu["field"].data)
    assert result["corrected"].gradients is scan.gradients


def test_the_transform_does_what_the_correction_does_and_has_an_inverse():
    result = mg.register.unwarp(FORWARD, fieldmap=FIELD, fieldmap_unit="Hz", jacobian=False, device="cpu", **GIVEN)
    applied = mg.register.apply(FORWARD, result.transform, interpolation="cubic", device="cpu")
    assert rms(applied.data - result["corrected"].data) < 0.1
    points = nibabel.affines.apply_affine(AFFINE, np.argwhere(INSIDE)[:, ::-1])
    moved = result.transform.points(points)
    np.testing.assert_allclose(moved - points, np.outer(HZ[INSIDE] * READOUT * 5, [0, 1, 0]), atol=1e-3)
    np.testing.assert_allclose(result.transform.inverse.points(moved), points, atol=0.01)


def phase_difference(folder, stored, affine=AFFINE, sign=1):
    """Files as BIDS names them. With 15 ms between the echoes, the phase wraps at 33 Hz."""
    noise = np.random.default_rng(0).normal(0, 5, (2, *SHAPE))
    signal = HEAD * np.exp(sign * 2j * np.pi * HZ * 0.015) + noise[0] + 1j * noise[1]
    written(folder, "sub-1_magnitude1", mg.Volume(np.abs(signal), affine))
    phase = mg.Volume(stored(np.angle(signal)), affine)
    return written(folder, "sub-1_phasediff", phase, EchoTime1=0.005, EchoTime2=0.02)


@pytest.mark.parametrize(
    "stored", [np.copy, lambda phase: np.rint(phase / np.pi * 4096), lambda phase: (phase / np.pi + 1) * 2047.5]
)
def test_a_wrapped_phase_difference_gives_the_planted_field(real_device, tmp_path, stored):
    fieldmap = phase_difference(tmp_path, stored)
    result = mg.register.unwarp(FORWARD, fieldmap=fieldmap, align_fieldmap=False, device=real_device, **GIVEN)
    assert rms(result["field"].data - HZ) < 0.08 * rms(HZ)
    assert result.summary["correlation"] > 0.95


def test_a_field_map_follows_the_head(real_device, tmp_path):
    affine = nibabel.affines.from_matvec(AFFINE[:3, :3], [6, 0, -5])
    fieldmap = phase_difference(tmp_path, np.copy, affine)
    result = mg.register.unwarp(FORWARD, fieldmap=fieldmap, device=real_device, **GIVEN)
    assert result.summary["movement_mm"] == pytest.approx(math.hypot(6, 5), abs=1)
    assert rms(result["field"].data - HZ) < 0.1 * rms(HZ)


def test_a_field_map_of_the_wrong_sign_fails(tmp_path):
    with pytest.raises(mg.MedGPUError, match="opposite sign"):
        mg.register.unwarp(FORWARD, fieldmap=phase_difference(tmp_path, np.copy, sign=-1), device="cpu", **GIVEN)


@pytest.mark.parametrize("outside", [0, np.nan])
def test_a_masked_map_in_other_units_is_extended_without_a_step(tmp_path, outside):
    masked = mg.Volume(np.where(INSIDE, HZ * math.tau, outside), AFFINE)
    fieldmap = written(tmp_path, "map", masked, Units="rad/s")
    field = mg.register.unwarp(FORWARD, fieldmap=fieldmap, device="cpu", **GIVEN)["field"].data
    np.testing.assert_allclose(field[INSIDE], HZ[INSIDE], atol=1e-3)
    assert np.abs(field - HZ)[ndimage.binary_dilation(INSIDE)].max() < 10


def test_the_command_writes_a_field_that_corrects_another_run_but_not_its_own_output(tmp_path, on_cpu):
    up = written(tmp_path, "up", FORWARD, PhaseEncodingDirection="j", TotalReadoutTime=READOUT)
    down = written(tmp_path, "down", REVERSE, PhaseEncodingDirection="j-", TotalReadoutTime=READOUT)
    folder = tmp_path / "out"
    run = CliRunner().invoke(app, ["unwarp", str(up), "-o", str(folder), "--reverse", str(down), "--device", "cpu"])
    assert run.exit_code == 0, run.output
    saved = mg.load(folder)
    np.testing.assert_array_equal(saved["corrected"].data, on_cpu["corrected"].data)
    np.testing.assert_allclose(saved.transform.points([-60, 90, 50]), on_cpu.transform.points([-60, 90, 50]), atol=1e-3)
    other = mg.register.unwarp(nibabel.load(down), fieldmap=folder / "field.nii.gz", device="cpu")
    assert rms(other["corrected"].data - HEAD) < 0.2 * rms(REVERSE.data - HEAD) and not other.warnings
    with pytest.raises(mg.MedGPUError, match="corrected already"):
        mg.register.unwarp(folder / "corrected.nii.gz", reverse=down, **GIVEN)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"phase_direction": None}, "phase direction of up is not known"),
        ({"readout_time": None}, "readout time of up is not known"),
        ({"readout_time": 40}, "readout_time"),
        ({"reverse": None}, "Give reverse or fieldmap"),
        ({"fieldmap": FIELD}, "only one"),
        ({"reverse_direction": "j"}, "same phase direction in the scanner"),
        ({"reverse_direction": "i"}, "90 degrees apart"),
        ({"reverse": FORWARD}, "distorted alike"),
        ({"phase_direction": "i"}, "distorted along j"),
        ({"reverse": mg.Volume(np.random.default_rng(0).random(SHAPE), AFFINE)}, "failed"),
        ({"reverse": mg.Volume(REVERSE.data, AFFINE + 500 * np.eye(4, k=3))}, "less than half"),
        ({"reverse": mg.Volume(np.where(INSIDE, HEAD, np.nan), AFFINE)}, "NaN"),
        ({"reverse": mg.Volume(np.zeros(SHAPE), AFFINE)}, "blank"),
        ({"epi": FORWARD.data[0]}, "2D"),
        ({"epi": FORWARD.after("resampled", "filters.resample")}, "has been resampled"),
        ({"epi": FORWARD.knowing(entities={"space": "T1w"})}, "resampled to the space T1w"),
        (
            {"epi": FORWARD.knowing(entities={"sub": "1"}), "reverse": REVERSE.knowing(entities={"sub": "2"})},
            "different subjects",
        ),
        ({"reverse": None, "fieldmap": FIELD, "fieldmap_unit": "phase"}, "needs its magnitude"),
        ({"reverse": None, "fieldmap": mg.Volume(100 * HZ, AFFINE)}, "would fold"),
        ({"reverse": None, "fieldmap": mg.Volume(np.stack([HZ, HZ]), AFFINE)}, "4D"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.register.unwarp(**{"epi": FORWARD, "reverse": REVERSE, "device": "cpu"} | GIVEN | changes)


def test_a_sidecar_that_is_incomplete_or_stale_is_noticed(tmp_path):
    options = {"fieldmap": FIELD, "fieldmap_unit": "Hz", "readout_time": READOUT, "device": "cpu"}
    with pytest.raises(mg.MedGPUError, match="only the axis, j"):
        mg.register.unwarp(written(tmp_path, "philips", FORWARD, PhaseEncodingAxis="j"), **options)
    flipped = written(tmp_path, "sub-1_dir-AP_epi", FORWARD, PhaseEncodingDirection="j")
    assert "points another way" in mg.register.unwarp(flipped, **options).warnings[0]
    transposed = nibabel.load(flipped)
    transposed.header.set_dim_info(phase=0)
    with pytest.raises(mg.MedGPUError, match="header names the axis i"):
        mg.register.unwarp(transposed, **options)


@given(st.integers(0, 10_000), st.tuples(st.integers(2, 9), st.integers(1, 4), st.integers(1, 4)))
def test_the_loops_along_columns_match_scipy_and_dense_algebra(device, seed, shape):
    random = np.random.default_rng(seed)
    values, shifts, upper = random.uniform(-1, 1, (3, *shape)).astype(np.float32)
    shifts *= 2
    with compute.on(device) as backend:
        columns = Columns(backend)
        put = backend.upload
        get = backend.download
        slopes = backend.empty((1, *shape))
        sampled = get(columns.sample(put(values[None]), put(shifts), slopes))[0]
        slopes = get(slopes)[0]
        matrix = SevenPoint(put(values + 4), put(upper[:-1]), 0, 0)
        solved = columns.solve(matrix, put(shifts))
        product = get(columns.multiply(matrix._replace(between_rows=2, within_rows=3), solved))
        solved = get(solved)
        unfolded = columns.unfold(put(shifts), 0.25)
        inverse = get(columns.invert(unfolded))
        unfolded = get(unfolded)
    index = np.arange(shape[0])
    for row, x in np.ndindex(shape[1:]):
        at = np.s_[:, row, x]
        places = (index + shifts[at] + np.array([[0], [-1e-5], [1e-5]])).clip(0, index[-1])
        spline = ndimage.map_coordinates(values[at], places[None], float, mode="nearest", prefilter=False)
        np.testing.assert_allclose(sampled[at], spline[0], atol=1e-5)
        np.testing.assert_allclose(slopes[at], (spline[2] - spline[1]) / 2e-5, atol=1e-3)
        dense = np.diag(values[at] + 4) + np.diag(upper[at][:-1], 1) + np.diag(upper[at][:-1], -1)
        np.testing.assert_allclose(dense @ solved[at], shifts[at], atol=1e-5)
        assert np.diff(index + unfolded[at]).min() > 0.249
        np.testing.assert_allclose(inverse[at], -np.interp(index, index + unfolded[at], unfolded[at]), atol=1e-4)
    beside = ndimage.correlate(solved, [[[0, 2, 0], [3, 0, 3], [0, 2, 0]]], mode="constant")
    np.testing.assert_allclose(product, shifts + beside, atol=1e-4)


def test_a_real_pair_agrees_with_itself_and_with_the_scanners_field_map(real_device, data):
    ap, pa, phase = (
        data(f"anatomy/bids_fieldmaps/sub-01/fmap/sub-01_{name}.nii.gz")
        for name in ("dir-AP_epi", "dir-PA_epi", "phasediff")
    )
    fitted = mg.register.unwarp(ap, reverse=pa, device=real_device)
    measured = mg.register.unwarp(ap, fieldmap=phase, device=real_device)
    other = mg.register.unwarp(pa, fieldmap=fitted["field"], device=real_device)["corrected"].data
    brain = brain_in(other, fitted["corrected"])
    assert np.corrcoef(fitted["corrected"].data[brain], other[brain])[0, 1] > 0.95
    assert np.median(np.abs(fitted["field"].data - measured["field"].data)[brain]) < 4
    assert not fitted.warnings and not measured.warnings


def test_frames_are_fetched_only_once_their_kernels_have_ended(emulated, monkeypatch):
    """On a GPU, `copy` runs in streams of its own."""
    events = []

    def note(owner, name):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(name) or call(*arguments))

    note(Columns, "sample")
    note(EmulatedBackend, "synchronise")
    note(EmulatedBackend, "copy")
    mg.register.unwarp(FORWARD, fieldmap=FIELD, device=emulated, **GIVEN)
    assert events[events.index("copy") - 1] == "synchronise"
