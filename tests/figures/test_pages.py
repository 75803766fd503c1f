"""Sizes, formats, text and refusals."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image
from support.figures import pixels

import napari_medgpu as mg
from napari_medgpu.figures.page import Page

ZMAP = mg.Volume(np.random.default_rng(0).normal(0, 2, (12, 14, 12)), np.diag([3.0, 3, 3, 1]), name="zstat1")
TITLE = r"$\frac{a$ <b>&amp; 50%"


def test_a_png_has_the_size_and_resolution_asked_for(tmp_path):
    mg.figure(ZMAP, tmp_path / "new/a.PNG", width=127, height=50.8, dpi=150)
    with Image.open(tmp_path / "new/a.PNG") as picture:
        assert picture.size == (750, 300) and picture.info["dpi"] == pytest.approx((150, 150), abs=0.1)


def test_text_stays_text_in_svg_and_pdf(tmp_path):
    mg.figure(ZMAP, tmp_path / "a.svg", title=TITLE + "\x07", dpi=60)
    texts = [node.text for node in ElementTree.parse(tmp_path / "a.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {TITLE, "L", "R", "z"} <= set(texts)
    mg.figure(ZMAP, tmp_path / "a.pdf", title=TITLE, width=127, dpi=60)
    content = (tmp_path / "a.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", content)[1]) == pytest.approx(360)


@pytest.mark.parametrize("options", [{}, {"width": 85}, {"layout": "mosaic", "title": "long " * 90}, {"height": 120}])
def test_no_text_leaves_the_page_or_covers_another(tested, options):
    figure = mg.figure(tested, dpi=100, **options)
    boxes = [text.get_window_extent().padded(-1.5) for text in figure.texts if text.get_text()]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_the_users_matplotlib_settings_neither_count_nor_change():
    usual = pixels(mg.figure(ZMAP, dpi=60))
    theirs = {"text.usetex": True, "text.color": "red", "font.size": 30, "savefig.bbox": "tight", "savefig.dpi": 20}
    with matplotlib.rc_context(theirs | {"image.origin": "lower", "figure.facecolor": "k", "figure.autolayout": True}):
        before = matplotlib.rcParams.copy()
        np.testing.assert_array_equal(pixels(mg.figure(ZMAP, dpi=60)), usual)
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_text("earlier")

    def fail(page, file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(Page, "savefig", fail)
    with pytest.raises(KeyboardInterrupt):
        mg.figure(ZMAP, tmp_path / "a.png", dpi=40)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.png", "earlier")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a.nii.gz"}, r"End its name with \.png"),
        ({"layout": "cube"}, "layout must be one of"),
        ({"at": (0, 0)}, "at must be x, y and z"),
        ({"at": (900, 0, 0)}, "outside the image"),
        ({"slices": [900]}, "outside the image"),
        ({"slices": 0}, "slices must be"),
        ({"layout": "planes", "slices": 3}, "apply to a row or a mosaic"),
        ({"contrast": "none"}, "Choose from all"),
        ({"inference": "mass"}, "not corrected by mass"),
        ({"maps": "fa"}, "no map 'fa'"),
        ({"alpha": 5}, "below 1"),
        ({"alpha": 0.01, "threshold": 3}, "takes the place"),
        ({"limits": (3, 3)}, "must rise"),
        ({"height": 20}, "do not fit"),
        ({"width": 5}, "do not fit"),
        ({"dpi": 1e5}, "too many pixels"),
    ],
)
def test_a_bad_option_is_refused_and_nothing_is_written(tested, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mg.MedGPUError, match=message):
        mg.figure(tested, **{"path": "a.png"} | options)
    assert not list(tmp_path.iterdir())


def test_the_command_needs_no_display_and_loads_neither_pyplot_nor_qt(tested, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    mg.save(tested, tmp_path / "group")
    script = """
import sys
from napari_medgpu.cli import main
for options in (["a.svg", "--layout", "glass"], ["b.svg", "--positions", "-6,24", "--radiological", "--map", "all/t"]):
    try:
        main(["figure", "group", *options, "--dpi", "50"])
    except SystemExit as stop:
        assert not stop.code
assert not {"matplotlib.pyplot", "nilearn", "qtpy", "napari"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert "line of sight" in (tmp_path / "a.svg").read_text("utf-8")
    assert "z = 24 mm" in (tmp_path / "b.svg").read_text("utf-8")
