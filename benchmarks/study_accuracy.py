"""Slow checks of a whole study: a real run beside ANTs and nilearn, real field maps, a planted cohort and null ones.

python -m benchmarks.study_accuracy ANATOMY_DATA WORK_FOLDER [real] [fieldmaps] [diffusion] [cohort] [null]

The work folder keeps the datasets and their preprocessing, which a second call reuses.
"""

import argparse
import json
import shutil
import time
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from scipy import ndimage

import napari_medgpu as mg
from benchmarks import study_peer
from benchmarks.timing import peer
from napari_medgpu.fmri.subject.runs import timings_of
from napari_medgpu.pipeline.study.stages.overlap import without_task_signals
from napari_medgpu.samples import study as simulated

_BRAINS = ("1000", "1001", "1002", "1003", "1004", "1005", "1119", "1128")
_LEFT_CAUDATE = 37
_CAUDATE_IN_ALLEN = (6, 7)
_CHANGE = 0.015
_VOLUMES = 80
_COHORTS = 200


def _only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def _peak_mm(image: mg.Volume) -> np.ndarray:
    return np.asarray(image.affine[:3] @ [*np.unravel_index(image.data.argmax(), image.shape)[::-1], 1])


def real(data: Path, work: Path, device: str) -> None:
    """All stimuli against rest, by both chains."""
    output = work / "real"
    started = time.process_time()
    mg.study(data / "bids_task", output, device=device)
    print(f"Ours: {time.process_time() - started:.0f} s of CPU time, unless it was done before")
    ours = {name: mg.load(_only(output, f"sub-02/func/*stat-{name}_statmap.nii.gz")) for name in ("z", "effect")}
    z = ours["z"]
    places = z.affine[:3, :3] @ np.argwhere(z.data > 5)[:, ::-1].T + z.affine[:3, 3:]
    print(f"Peak z {z.data.max():.1f} at {_peak_mm(z)}; {(places[1] < -45).mean():.1%} of z > 5 lies behind y = -45")
    if peer("ants") is None:
        print("antspyx is not installed, so there is no comparison.")
        return
    chains = {"ours": {name: own.data for name, own in ours.items()}}
    for warp in study_peer.WARPS:
        files = study_peer.maps(data / "bids_task/sub-02", output / "sub-02", work / "peer", warp)
        chains[warp] = {name: mg.load(path).data_on_grid_of(z) for name, path in files.items()}
    for pair, name in product(combinations(chains, 2), ours):
        maps = np.stack([chains[chain][name] for chain in pair])
        both = (maps != 0).all(axis=0)
        print(f"{' and '.join(pair)}, {name}: r = {np.corrcoef(maps[:, both])[0, 1]:.3f} in {both.sum():,} voxels")


def fieldmaps(data: Path, work: Path, device: str) -> None:
    """How well the mean of the preprocessed run agrees with the T1, in the template's space."""
    dataset = work / "fieldmaps"
    shutil.copytree(data / "bids_fieldmaps", dataset, dirs_exist_ok=True, copy_function=shutil.copyfile)
    means = {}
    for kind, linked in {"none": "", "field map": "phasediff", "reversed pair": "epi"}.items():
        for sidecar in dataset.glob("sub-01/fmap/*.json"):
            wanted = ["func/sub-01_task-fa_bold.nii.gz"] if sidecar.stem.rpartition("_")[2] == linked else []
            sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"IntendedFor": wanted}))
        row = mg.study(dataset, work / "fieldmaps_out", device=device).summary.iloc[1]
        means[kind] = row, mg.load(_only(work, "fieldmaps_out/sub-01/func/*boldref.nii.gz"))
    t1 = mg.load(_only(work, "fieldmaps_out/sub-01/anat/*space-*T1w.nii.gz"))
    t1 = mg.filters.resample(t1, means["none"][1], device="cpu").data
    inside = np.all([mean.data > 0 for _, mean in means.values()], axis=0) & (t1 > 0)
    for kind, (row, mean) in means.items():
        agreement = -np.corrcoef(_detail(t1, inside), _detail(mean.data, inside))[0, 1]  # the contrasts are opposite
        figures = f"registration quality {row['epi_quality']}, boundary cost {row['boundary_cost']}"
        print(f"{kind} ({row['distortion']}): correlation {agreement:.3f}, {figures}")


def _detail(values: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Over its local mean, which takes the coils' shading away. The brain's edge is left out."""
    local = ndimage.gaussian_filter(values * inside, 3.0) / np.maximum(ndimage.gaussian_filter(1.0 * inside, 3.0), 1e-6)
    core = ndimage.binary_erosion(inside, iterations=2)
    return np.asarray(values[core] / local[core])


def diffusion(data: Path, work: Path, device: str) -> None:
    """A real pair of opposite phase directions, whose two FA maps should agree in the template's space."""
    subject = work / "ap_pa/sub-01"
    given = data.parent / "tracts/ap_pa"
    names = {given / "t1.nii.gz": "anat/sub-01_T1w.nii.gz"}
    for path in (*given.glob("ap.*"), *given.glob("pa.*")):
        direction, _, ending = path.name.partition(".")
        names[path] = f"dwi/sub-01_dir-{direction.upper()}_dwi.{ending}"
    for path, name in names.items():
        (subject / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, subject / name)
    study = mg.study(subject.parent, work / "ap_pa_out", device=device)
    ap, pa = (mg.load(path) for path in sorted(work.glob("ap_pa_out/sub-01/dwi/*param-fa_dwimap.nii.gz")))
    both = ap.covered & pa.covered
    print(f"The FA maps correlate at {np.corrcoef(ap.data[both], pa.data[both])[0, 1]:.3f}")
    print(study.analyses[0].regions.tables["regions"][["image", "name", "mean"]].to_string())


def _cohort(data: Path, work: Path) -> Path:
    """Eight labelled brains. Each has a run in which its left caudate answers faces, and a run of rest."""
    dataset = work / "cohort"
    if (dataset / "dataset_description.json").exists():
        return dataset
    for number, name in enumerate(_BRAINS):
        t1, labels, classes = (mg.load(data / f"labelled/{name}_{part}.nii.gz") for part in ("t1", "labels", "tissues"))
        tissues = np.stack([classes.data == label for label in (1, 2, 3)]).astype(np.float32)
        caudate = _CHANGE * (labels.data == _LEFT_CAUDATE)
        values = np.asarray(t1, np.float32) * (900 / np.percentile(t1.data[classes.data == 3], 50))
        scans = {"rest": 0 * caudate, simulated.TASK: caudate}
        for task, change in scans.items():
            head = simulated.Head(t1.affine, values, tissues, {"faces": change, "houses": 0 * change})
            options: dict[str, Any] = {"runs": 1, "volumes": _VOLUMES, "voxel_mm": 3.5}
            simulated.write_subject(dataset, f"sub-{name}", head, np.random.default_rng(number), **options)
            for path in dataset.glob(f"sub-{name}/func/*{simulated.TASK}*") if task == "rest" else ():
                path.rename(path.with_name(path.name.replace(simulated.TASK, task)))
        _only(dataset, f"sub-{name}/func/*rest_events.tsv").unlink()
    simulated.write_json(dataset / "dataset_description.json", {"Name": "Labelled brains", "BIDSVersion": "1.10.0"})
    return dataset


def cohort(data: Path, work: Path, device: str) -> None:
    """The structure's place in the template is that of the Allen atlas, which had no part in the registration."""
    allen = mg.load(data / "atlases/allen.nii.gz")
    caudate = (
        allen.affine[:3, :3] @ np.argwhere(np.isin(allen.data, _CAUDATE_IN_ALLEN))[:, ::-1].T + allen.affine[:3, 3:]
    )
    caudate = caudate[:, caudate[0] < 0]
    for registration in ("deformable", "affine"):
        options: dict[str, Any] = {"task": simulated.TASK, "contrast": simulated.CONTRAST, "resolution": 3}
        study = mg.study(_cohort(data, work), work / registration, **options, registration=registration, device=device)
        group = study.group
        peak = _peak_mm(group["t"])
        significant = group["p_fwe"].data <= 0.05
        print(
            f"{registration}: {group.summary['subjects']} subjects; peak t {group['t'].data.max():.1f} at {peak}, "
            f"{np.linalg.norm(caudate - peak[:, None], axis=0).min():.1f} mm from the caudate; largest effect "
            f"{group['effect'].data.max():.2f}%; {significant.sum()} significant voxels in "
            f"{ndimage.label(significant, np.ones((3, 3, 3)))[1]} clusters"
        )


def null(data: Path, work: Path, device: str) -> None:
    """Each cohort is the eight preprocessed runs of rest, with one new random design for all, and new groups."""
    if (work / "deformable").exists() and not (work / "null").exists():  # for its anatomies
        shutil.copytree(work / "deformable", work / "null")
    mg.study(_cohort(data, work), work / "null", task="rest", resolution=6, level="participant", device=device)
    subjects = []
    for folder in sorted(work.glob("null/sub-*/func")):
        bold, mask = (mg.load(_only(folder, f"*rest*{ending}.nii.gz")) for ending in ("preproc_bold", "brain_mask"))
        table = pandas.read_csv(_only(folder, "*rest*timeseries.tsv"), sep="\t")
        subjects.append((bold, mask, table.drop(columns=["framewise_displacement", "dvars", "global_signal"])))
    random = np.random.default_rng(0)
    found = {"one group": 0, "two groups": 0}
    for number in range(_COHORTS):
        lengths = random.uniform(2, 20, (12, 2))
        onsets = np.cumsum(lengths.ravel())[::2]
        events = {"task": np.column_stack([onsets, lengths[:, 1]])[onsets < simulated.TR * (_VOLUMES - 4)]}
        blocks = {"task": np.column_stack([events["task"], np.ones(len(events["task"]))])}
        options: dict[str, Any] = {"confound_columns": "*", "fwhm": 6, "n_permutations": 0, "device": device}
        effects = []
        for bold, mask, table in subjects:
            (timing,) = timings_of([bold], None, [])
            columns = {name: values.to_numpy() for name, values in table.items()}
            confounds = pandas.DataFrame(without_task_signals(columns, blocks, timing, []))
            effects.append(mg.fmri.subject_test(bold, events, mask=mask, confounds=confounds, **options)["effect"])
        groups = {"group": random.permutation(["a", "b"] * 4)}
        tests = [mg.fmri.group_test(effects, seed=number, device=device)]
        tests.append(mg.fmri.group_test(effects, groups, "a - b", formula="group", seed=number, device=device))
        for name, test in zip(found, tests, strict=True):
            found[name] += bool(test.summary["significant_voxel"])
        if (number + 1) % 50 == 0:
            print(f"Of {number + 1} null cohorts, these had a voxel with a family-wise p of at most 0.05: {found}")


def main() -> None:
    checks = {check.__name__: check for check in (real, fieldmaps, diffusion, cohort, null)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.checks:
        checks[name](arguments.data, arguments.work, arguments.device)


if __name__ == "__main__":
    main()
