"""Atlases and the files that name their regions."""

import numpy as np
import pandas
import pytest
from nilearn import datasets

import napari_medgpu as mg
from napari_medgpu.io.metadata.recognition import is_labels

LABELS = mg.Volume(np.array([[[0, 1, 2, 2]]], np.uint8), np.eye(4))
NAMES = {1: "Left", 2: "Right"}
XML = """<?xml version="1.0" encoding="ISO-8859-1"?>
<atlas><header><type>{}</type><images><imagefile>/Own/own-prob-2mm</imagefile>
<summaryimagefile>/Own/own-maxprob-thr25-2mm</summaryimagefile></images></header>
<data><label index="{}" x="1" y="1" z="1">Left</label><label index="{}" x="2" y="1" z="1">Right</label></data>
</atlas>"""
SNAP = '# ITK-SnAP\n 0 0 0 0 0 0 0 "Clear Label"\n 1 255 0 0 0.5 1 1 "Left"\n 2 0 255 0 1 1 1 "Right"\n'


@pytest.mark.parametrize(
    ("image", "file", "text"),
    [
        ("a", "a.tsv", "index\tabbreviation\tname\n1\tL\tLeft\n2\tR\tRight\n"),
        ("sub-1/anat/sub-1_dseg", "dseg.tsv", "name\tindex\nLeft\t1\nRight\t2\n"),
        ("atlas-a_res-2_dseg", "atlas-a_dseg.tsv", "index\tlabel\n1\tLeft\n2\tRight\n"),
        ("aseg", "FreeSurferColorLUT.txt", "#No. Name R G B A\n\n0 Unknown 0 0 0 0\n1\tLeft  7 1 1 0\n2 Right 2 2 2 0"),
        ("a", "a.label", SNAP),
        ("a", "a.csv", "My atlas\n\nLabel;Region\r\n2;Right\r\n1;Left\r\n"),
        ("a", "a.csv", "1,Left\n2,Right\n"),
        ("a", "a.nii.txt", "1 Left 2001\n2 Right 2002\n"),
        ("a", "a.json", '{"labels": ["Air", "Left", "Right"]}'),
        ("a", "a.xml", XML.format("Label", 1, 2)),
        ("Own/own-maxprob-thr50-2mm", "Own.xml", XML.format("Probabilistic", 0, 1)),
    ],
)
def test_names_are_found_beside_the_image(tmp_path, image, file, text):
    path = tmp_path / f"{image}.nii.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    mg.save(LABELS, path)
    (tmp_path / file).write_text(text)
    assert mg.load(path).known.label_names == NAMES
    assert is_labels(mg.load(path))
    assert mg.regions.atlas(LABELS, tmp_path / file).known.label_names == NAMES


@pytest.mark.parametrize("scale", [1, 100])
def test_a_probabilistic_atlas_gives_its_likeliest_regions(tmp_path, scale):
    (tmp_path / "Own").mkdir()
    frames = np.array([[0.2, 0.6, 0.3, 0], [0.1, 0.4, 0.7, 0.25]]).reshape(2, 1, 1, 4)
    mg.save(mg.Volume(scale * frames, np.eye(4)), tmp_path / "Own/own-prob-2mm.nii.gz")
    (tmp_path / "Own.xml").write_text(XML.format("Probabalistic", 0, 1))  # as some of FSL's files spell it
    for source in "Own.xml", "Own/own-prob-2mm.nii.gz":
        atlas = mg.regions.atlas(tmp_path / source)
        assert (atlas.data.tolist(), atlas.known.label_names) == (LABELS.data.tolist(), NAMES)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgz", ".nrrd", ".mif"])
def test_names_survive_resampling_and_saving(tmp_path, suffix):
    atlas = mg.regions.atlas(LABELS, {1: "Hjärna #1", 2: "b c"})
    mg.save(
        mg.filters.resample(atlas, mg.Volume(np.ones((2, 2, 8)), np.diag([0.5, 0.5, 0.5, 1])), device="cpu"),
        tmp_path / f"a{suffix}",
    )
    assert mg.load(tmp_path / f"a{suffix}").known.label_names == {1: "Hjärna #1", 2: "b c"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("index,name\n0,Left\n1,Right\n", r"do not match.*no name \(2\)"),
        ("index,name\n1,Left\n1,Right\n2,x\n", "both 'Left' and 'Right'"),
        ("index,name\n1,Left\n2.5,Right\n", "no whole number"),
    ],
)
def test_names_that_do_not_match_are_refused_but_the_image_opens(tmp_path, text, cause):
    mg.save(LABELS, tmp_path / "a.nii")
    (tmp_path / "a.csv").write_text(text)
    assert mg.load(tmp_path / "a.nii").known.label_names == {}
    with pytest.raises(mg.MedGPUError, match=cause):
        mg.regions.measure(LABELS, tmp_path / "a.nii")


def test_colours_are_not_taken_for_names(tmp_path):
    (tmp_path / "a.tsv").write_text("index\tcolor\n1\t#ff0000\n2\t#00ff00\n")
    with pytest.raises(mg.MedGPUError, match="columns index and name"):
        mg.regions.atlas(LABELS, tmp_path / "a.tsv")


def test_the_names_of_a_finer_atlas_are_warned_of():
    assert "finer atlas" in mg.regions.measure(LABELS, LABELS, names=NAMES | {3: "c", 4: "d"}).warnings[0]


def test_other_files_beside_the_image_are_passed_over(tmp_path):
    mg.save(LABELS, tmp_path / "a.nii")
    (tmp_path / "a.txt").write_text("Drawn on a Monday.")
    (tmp_path / "a.tsv").write_text("label\tvolume\n1\t3.5\n")
    assert mg.regions.measure(LABELS, tmp_path / "a.nii").tables["regions"]["name"].tolist() == ["1", "2"]


def test_an_atlas_by_name_comes_from_nilearn(tmp_path, monkeypatch):
    mg.save(LABELS, tmp_path / "fetched.nii")
    lut = pandas.DataFrame({"index": [0, 1, 2], "name": ["Background", "Left", "Right"]})
    fetched = {200: {"maps": str(tmp_path / "fetched.nii"), "lut": lut}}
    monkeypatch.setattr(datasets, "fetch_atlas_schaefer_2018", lambda n_rois, verbose: fetched[n_rois])
    atlas = mg.regions.atlas("Schaefer-200")
    assert (atlas.known.label_names, atlas.known.space) == (NAMES, "MNI152")


def test_being_offline_is_explained(monkeypatch):
    def offline(**_):
        raise ConnectionError

    monkeypatch.setattr(datasets, "fetch_atlas_aal", offline)
    with pytest.raises(mg.MedGPUError, match=r"could not be downloaded.*nilearn_data"):
        mg.regions.atlas("aal")


def test_every_name_fits_the_signature_of_its_fetcher():
    from inspect import signature

    from napari_medgpu.regions.fetching import FETCHERS

    for fetcher, arguments in FETCHERS.values():
        assert signature(getattr(datasets, f"fetch_atlas_{fetcher}")).bind(**arguments, verbose=0)


@pytest.mark.parametrize(
    ("name", "point", "region"),
    [("cit168", (-25, 2, 0), "L Putamen"), ("allen", (25, 2, 0), "Pu"), ("schaefer200", (-10, -95, 0), "LH_Vis")],
)
def test_real_atlases_name_known_places(data, name, point, region):
    atlas = mg.regions.atlas(data(f"anatomy/atlases/{name}.nii.gz"))
    voxel = np.rint(np.linalg.solve(atlas.affine, [*point, 1])[2::-1]).astype(int)
    assert region in atlas.known.label_names[atlas.data[tuple(voxel)]]
