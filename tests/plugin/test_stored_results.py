"""Result folders of format 1, as the first release wrote them, must open for good. Never write them anew."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest

import napari_medgpu as mg

STORED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("name", "shown", "peak"),
    [
        ("group", "significant t (maps, one)", None),
        ("tensor", "fa (dwi, tensor)", 0.799),
        ("kmeans", "labels (scan)", 2),
    ],
)
def test_a_stored_folder_opens_whole(viewer, name, shown, peak):
    folder = STORED / name
    result, made = mg.load(folder), json.loads((folder / "result.json").read_text())
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*.*")} - {"result.json"}
    assert files == {f"{name}.nii.gz" for name in result} | {f"{name}.tsv" for name in result.tables}
    assert (dict(result.settings), dict(result.summary)) == (made["settings"], made["summary"])
    for key, item in result.maps.items():
        image = nibabel.load(folder / f"{key}.nii.gz")
        np.testing.assert_array_equal(item.volume.data.T, np.squeeze(image.dataobj))
        np.testing.assert_array_equal(item.volume.affine, np.diag([-2, 3, 4, 1]))
        assert {field: getattr(item, field) for field in made["maps"][key]} == made["maps"][key]
    for key, table in result.tables.items():
        written = pandas.read_csv(folder / f"{key}.tsv", sep="\t")
        pandas.testing.assert_frame_equal(table, written, check_dtype=False, check_index_type=False)
    viewer.open(folder, plugin="napari-medgpu")
    assert viewer.layers[shown].visible
    assert np.nanmax(viewer.layers[shown].data) == pytest.approx(peak or result.summary["one/peak"], rel=1e-3)
