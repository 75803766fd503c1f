"""What a figure shows with no option set, and what it says of it."""

from dataclasses import replace

import numpy as np
import pytest
from support.figures import MNI_AFFINE, MNI_SHAPE, blob, is_cold, is_warm, panels, pixels, places_in, prose, words

import napari_medgpu as mg
from napari_medgpu import samples
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.volume import Header
from napari_medgpu.figures import colours
from napari_medgpu.figures.content import Choices, pictures_of
from napari_medgpu.io.tables.saved import write_table

NATIVE = np.diag([3.0, 3, 3, 1])


def bars(figure):
    return sorted(axes.get_ylim() for axes in panels(figure, "colour bar"))


@pytest.mark.parametrize(("inference", "p_name"), [(None, "tfce_p_fwe"), ("voxel", "p_fwe")])
@pytest.mark.parametrize("alpha", [None, 0.01])
def test_a_test_shows_exactly_its_significant_voxels_and_the_bars_span_them(tested, inference, p_name, alpha):
    t = tested["all/t"].data
    passes = tested[f"all/{p_name}"].data <= np.float32(alpha or 0.05)
    (picture,) = pictures_of(tested, Choices(contrast="all", inference=inference, alpha=alpha))
    np.testing.assert_array_equal(picture.layers[-1].volume.data, np.where(passes, t, np.nan))
    figure = mg.figure(tested, contrast="all", inference=inference, alpha=alpha, dpi=60)
    spans = [(values.min(), values.max()) for values in (t[passes & (t < 0)], t[passes & (t > 0)])]
    np.testing.assert_allclose(bars(figure), spans)
    how = "voxelwise" if inference else "by TFCE"
    assert f"p ≤ {alpha or 0.05}, family-wise corrected {how} (two-sided, 100 sign flips)" in prose(figure)
    peak = MNI_AFFINE @ (*np.unravel_index(t.argmax(), t.shape)[::-1], 1)
    assert {f"{axis} = {value:.0f} mm" for axis, value in zip("xyz", peak, strict=False)} <= set(words(figure))


def test_each_contrast_has_a_row_and_one_without_findings_has_no_colour(tested):
    figure = mg.figure(tested, dpi=60)
    picture = pixels(figure)
    coloured = [len(places_in(figure, axes, is_warm(picture) | is_cold(picture))) > 0 for axes in panels(figure)]
    assert coloured == [True] * 3 + [False] * 3 and len(bars(figure)) == 2
    assert "Contrast: $a$ <b>" in words(figure) and "No voxel is significant" in prose(figure)
    assert "on the MNI template" in prose(figure)


def test_a_chosen_threshold_is_not_called_corrected(tested):
    figure = mg.figure(tested, contrast="all", threshold=2, dpi=60)
    assert "|t| ≥ 2: a chosen threshold, with no correction" in prose(figure) and "family" not in prose(figure)
    assert bars(figure)[1][0] == pytest.approx(2, abs=0.05)


def test_a_saved_result_gives_the_same_figure(tested, tmp_path):
    mg.save(tested, tmp_path / "group")
    np.testing.assert_array_equal(pixels(mg.figure(tmp_path / "group", dpi=50)), pixels(mg.figure(tested, dpi=50)))
    assert len(panels(mg.figure(tmp_path / "group/all", dpi=50))) == 3
    lone = mg.figure(tmp_path / "group/all/t.nii.gz", dpi=50)
    np.testing.assert_allclose(bars(lone), bars(mg.figure(tested, inference="voxel", dpi=50)))
    assert bars(mg.figure(tmp_path / "group/all/p_fwe.nii.gz", dpi=50)) == [pytest.approx((0.01, 0.05))]


@pytest.mark.parametrize(("affine", "space"), [(NATIVE, None), (MNI_AFFINE, "T1w"), (MNI_AFFINE, "MNIInfant")])
def test_a_map_outside_mni_space_gets_neither_the_template_nor_a_glass_brain(affine, space):
    volume = mg.Volume(9 * blob((0, 0, 0), 20), affine, name="zstat1").knowing(
        entities={"space": space} if space else {}
    )
    assert "template" not in prose(mg.figure(volume, dpi=50))
    with pytest.raises(mg.MedGPUError, match="not known to lie in it"):
        mg.figure(volume, layout="glass")


def test_an_underlay_of_another_subject_or_place_is_refused():
    volume = mg.Volume(9 * blob((0, 0, 0), 20), NATIVE, name="zstat1").knowing(entities={"sub": "01"})
    with pytest.raises(mg.MedGPUError, match="different subjects"):
        mg.figure(volume, underlay=volume.knowing(entities={"sub": "02"}))
    with pytest.raises(mg.MedGPUError, match="hardly overlap"):
        mg.figure(volume, underlay=mg.Volume(volume.data, NATIVE + np.outer((300, 0, 0, 0), (0, 0, 0, 1))))


@pytest.mark.parametrize(("baseline", "ground"), [(1, "Shown on the run's mean"), (0, "Grey marks the voxels")])
def test_a_subjects_test_lies_on_its_own_run_when_saved(baseline, ground, tmp_path):
    rng = np.random.default_rng(0)
    head = rng.uniform(500, 1500, (8, 9, 10))
    run = mg.Volume(baseline * head + rng.normal(size=(40, 8, 9, 10)), NATIVE, tr=2)
    result = mg.fmri.subject_test(run, "rest 10, task 10", mask="all", n_permutations=20, device="cpu")
    mg.save(result, tmp_path / "subject")
    assert ground in prose(mg.figure(tmp_path / "subject", dpi=50))
    np.testing.assert_allclose(result["anatomy"].data, baseline * head, atol=2)


def test_another_tools_statistic_says_that_its_cut_is_not_corrected():
    values = 9 * blob((0, 0, 0), 20)
    assert "z ≥ 3.1: for display only" in prose(mg.figure(mg.Volume(values, NATIVE, name="zstat1"), dpi=50))
    cut = mg.figure(mg.Volume(values * (values > 2.3), NATIVE, name="thresh_zstat1"), dpi=50)
    assert "as thresholded in the file" in prose(cut) and bars(cut)[0][0] == pytest.approx(values[values > 2.3].min())


def test_a_fit_shows_its_main_maps_and_the_colours_of_its_directions():
    scan = samples.diffusion_scan()
    figure = mg.figure(mg.dmri.fit(scan.dwi, "tensor", mask=scan.mask, device="cpu"), slices=[8], dpi=80)
    assert {"FA", "MD (mm²/s)", "left-right"} <= set(words(figure)) and len(panels(figure)) == 3
    picture = pixels(figure)
    for channel, place in enumerate([(0, 26), (36, -46), (21, -13)]):  # genu, optic radiation, internal capsule
        x, y = panels(figure)[2].transData.transform(place)
        assert picture[len(picture) - int(y), int(x)].argmax() == channel


def test_labels_have_naparis_colours_and_their_names():
    napari_layers = pytest.importorskip("napari.layers")
    labels = np.arange(1, 300, dtype=np.int32)
    expected = napari_layers.Labels(labels[None]).colormap.map(labels)[:, :3]
    np.testing.assert_allclose(colours.label_colours(labels), expected, atol=0.5 / 255)
    values = np.repeat([0, 2, 7], 1000).reshape(10, 15, 20).astype(np.uint8)
    atlas = mg.Volume(values, NATIVE).knowing(label_names={2: r"$\bad{$"})
    figure = mg.figure(atlas, dpi=60)
    assert {r"$\bad{$", "7"} <= set(words(figure))
    shown = {tuple(colour) for colour in panels(figure)[0].images[0].get_array().reshape(-1, 3)}
    assert shown == {(0, 0, 0), *map(tuple, np.rint(255 * expected[[1, 6]]))} and pixels(figure).any()


@pytest.mark.parametrize(("channels", "intent", "seen"), [((200, 40, 10), 2003, 1), ((200, 40, 10, 51), 2004, 0.2)])
def test_a_colour_image_keeps_its_colours_unless_one_channel_is_asked_for(channels, intent, seen):
    data = np.array(channels, np.uint8)[:, None, None, None] * np.ones((20, 20, 20), np.uint8)
    image = mg.Volume(data, NATIVE, header=Header(intent_code=intent))

    def middle(**options):
        picture = panels(mg.figure(image, dpi=60, **options))[-1].images[0].get_array()
        return picture[len(picture) // 2, picture.shape[1] // 2, :3]

    np.testing.assert_allclose(middle(), seen * np.array(channels[:3]), atol=1)
    assert np.ptp(middle(frame=1)) == 0


def test_a_registration_bears_the_edges_of_its_fixed_file(tmp_path):
    head = blob((0, -18, 18), 50) + (blob((20, 0, 18), 20) > 0.5) + 0.5 * (blob((-30, -50, 0), 15) > 0.5)
    mg.save(mg.Volume(head, NATIVE), tmp_path / "t1.nii")
    moving = mg.Volume(np.roll(head, 1, axis=1), NATIVE, name="t2")
    result = mg.register.align(moving, tmp_path / "t1.nii", model="rigid", device="cpu")
    figure = mg.figure(result, dpi=80)
    assert "Red: the edges of t1." in words(figure) and is_warm(pixels(figure)).sum() > 100
    assert not is_warm(pixels(mg.figure(replace(result, inputs=()), dpi=80))).any()


def test_a_filtered_scan_is_compared_with_its_input_in_one_window():
    noisy = mg.Volume(np.random.default_rng(0).normal(100, 10, (3, 20, 20, 20)), NATIVE, name="noisy")
    figure = mg.figure(mg.filters.smooth(noisy, 6, device="cpu"), underlay=noisy, frame=2, dpi=60)
    before, after = (axes.images[0].get_array()[30:-30, 30:-30].std() for axes in panels(figure)[2::3])
    assert bars(figure)[0] == bars(figure)[1] and before > 1.5 * after and "noisy" in words(figure)


def test_a_scan_of_another_range_keeps_its_own_window():
    scan = mg.Volume(np.random.default_rng(0).uniform(0, 1, (20, 20, 20)), NATIVE)
    tops = [top for _, top in bars(mg.figure(scan, underlay=scan.with_data(500 * scan.data), dpi=40))]
    assert tops == pytest.approx([1, 500], rel=0.01)


@pytest.mark.parametrize("kind", ["image", "scalar", "statistic", "p", "fraction", "labels"])
@pytest.mark.parametrize("fill", [0, 1, np.nan, np.inf])
def test_an_empty_or_constant_map_of_any_kind_is_drawn(kind, fill):
    volume = mg.Volume(np.full((6, 7, 8), fill, np.float32), NATIVE).knowing(meaning=Meaning(kind))
    figure = mg.figure(volume, layout="row" if fill == 1 else None, dpi=40)
    assert panels(figure) and np.isfinite(bars(figure)).all() and "nan" not in prose(figure)


@pytest.fixture
def atlas():
    labels = (blob((40, 0, 0), 10) > 0.5) + 2 * (blob((-40, 0, 0), 10) > 0.5)
    return mg.Volume(labels.astype(np.uint8), MNI_AFFINE).knowing(label_names={1: "$right$", 2: "left"})


def test_regions_are_charted_with_their_values_and_tests(atlas):
    maps = 5 * (atlas.data == 1) + np.random.default_rng(0).normal(size=(8, *MNI_SHAPE))
    measured = mg.regions.measure(mg.Volume(maps, MNI_AFFINE), atlas)
    figure = mg.figure(measured, dpi=60)
    dots = [line.get_xdata() for line in panels(figure, "chart")[0].lines]
    np.testing.assert_allclose(dots[0], maps[:, atlas.data == 1].mean(axis=1), rtol=1e-5)
    assert {"$right$", "left"} <= set(words(figure))
    figure = mg.figure(mg.fmri.group_test(measured, device="cpu"), dpi=60)
    first, second = panels(figure, "chart")[0].patches
    assert first.get_width() == pytest.approx(np.mean(dots[0]) / np.std(dots[0], ddof=1) * 8**0.5, rel=1e-3)
    assert first.get_facecolor() == colours.HOT[0] != second.get_facecolor()


@pytest.mark.parametrize("two_sided", [False, True])
def test_regions_with_equal_p_are_ranked_in_the_direction_that_was_tested(two_sided):
    maps = np.random.default_rng(0).normal(size=(12, 1, 1, 80)) + np.linspace(-2, 0, 80)
    measured = mg.regions.measure(maps, np.arange(1, 81).reshape(1, 1, 80))
    tested = mg.fmri.group_test(measured, two_sided=two_sided, n_permutations=200, device="cpu")
    t = maps.mean(axis=0).ravel() / maps.std(axis=0, ddof=1).ravel() * 12**0.5
    expected = sorted(t, key=abs if two_sided else None, reverse=True)[:60]
    shown = [bar.get_width() for bar in panels(mg.figure(tested, dpi=30), "chart")[0].patches]
    assert shown == pytest.approx(expected, abs=1e-3)


def test_a_saved_table_is_charted_with_its_quantities_apart(atlas, tmp_path):
    images = [mg.Volume(np.full(MNI_SHAPE, value), MNI_AFFINE) for value in (0.4, 0.6, 0.001)]
    table = mg.regions.measure(images, atlas).tables["regions"].assign(quantity=["fa"] * 4 + ["md"] * 2)
    write_table(table, tmp_path / "regions.tsv")
    for source in (tmp_path / "regions.tsv", tmp_path):
        figure = mg.figure(source, dpi=30)
        means = [axes.lines[1].get_xdata()[0] for axes in panels(figure, "chart")]
        assert means == pytest.approx([0.5, 0.001]) and {"fa", "md", "$right$"} <= set(words(figure))
    write_table(table.drop(columns="mean"), tmp_path / "other.tsv")
    with pytest.raises(mg.MedGPUError, match="no table of measures"):
        mg.figure(tmp_path / "other.tsv")


def test_a_series_regions_are_charted_over_time(atlas):
    run = mg.Volume(np.arange(1.0, 6)[:, None, None, None] * np.ones(MNI_SHAPE), MNI_AFFINE, tr=2)
    figure = mg.figure(mg.regions.measure(run, atlas), dpi=60)
    seconds, height = panels(figure, "chart")[0].lines[0].get_data()
    assert list(seconds) == [0, 2, 4, 6, 8] and (np.diff(height) < 0).all() and "time (s)" in words(figure)
