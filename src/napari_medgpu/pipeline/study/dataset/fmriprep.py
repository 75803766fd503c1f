"""fMRIPrep's derivatives: the runs in one template's space, with their masks, confounds and events."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from napari_medgpu.core.grid import is_own_space
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.io.metadata.sidecars import events_of, sidecar_fields
from napari_medgpu.io.names import stem
from napari_medgpu.pipeline.study.dataset.scans import Dataset, Scan, Subject, images_in, joined, subject_folders

PREPROCESSED = "desc-preproc_bold"
OF_SPACE = ("space", "cohort", "res", "den", "desc")
"""The entities that preprocessing adds to a run's name."""

_USUAL_SPACE = "MNI152NLin2009cAsym"


def derivatives(root: Path, raw: Path | None, wanted_space: str | None) -> Dataset:
    found = {folder: images_in(folder, "func", PREPROCESSED) for folder in subject_folders(root)}
    grid = _chosen_grid(root, [path for paths in found.values() for path in paths], wanted_space)
    raw = raw or _raw_of(root, [folder.name for folder in found])
    subjects = [
        Subject(folder.name.removeprefix("sub-"), tuple(_run(path, root, raw) for path in paths if _grid(path) == grid))
        for folder, paths in found.items()
    ]
    # Those for whom fMRIPrep failed are named too.
    labels = {subject.label for subject in subjects}
    of_raw = (folder.name.removeprefix("sub-") for folder in subject_folders(raw))
    subjects += [Subject(label) for label in of_raw if label not in labels]
    return Dataset(root, tuple(subjects), raw, grid[0])


def _grid(path: Path) -> tuple[str, ...]:
    entities = entities_of(path)
    return tuple(entities.get(key, "") for key in ("space", "cohort", "res"))


def _chosen_grid(root: Path, runs: list[Path], wanted_space: str | None) -> tuple[str, ...]:
    counts = Counter(grid for grid in map(_grid, runs) if grid[0] and not is_own_space(grid[0]))
    if not counts:
        raise MedGPUError(
            f"No preprocessed run of {root} is in a template's space, so its subjects cannot be compared. "
            "Run fMRIPrep with --output-spaces MNI152NLin2009cAsym, or give the raw dataset."
        )
    fitting = [grid for grid in counts if wanted_space is None or grid[0].casefold() == wanted_space.casefold()]
    if not fitting:
        spaces = ", ".join(sorted({grid[0] for grid in counts}))
        raise MedGPUError(f"{root} has no runs in the space {wanted_space}. Choose a template among {spaces}.")
    return max(sorted(fitting), key=lambda grid: (counts[grid], grid[0] == _USUAL_SPACE))


def _raw_of(root: Path, subjects: list[str]) -> Path:
    """The dataset that the derivatives link to or lie in, or else their own folder."""
    places = [root / "sourcedata" / "raw", root / "sourcedata"]
    with suppress(MedGPUError, KeyError, TypeError, ValueError):
        link = str(sidecar_fields(root / "dataset_description.json")["DatasetLinks"]["raw"])
        places.insert(0, root / (url2pathname(urlparse(link).path) if link.startswith("file:") else link))
    places += [folder.parent for folder in (root, *root.parents[:2]) if folder.name == "derivatives"]
    return next((place for place in places if any((place / subject).is_dir() for subject in subjects)), root)


def _run(path: Path, root: Path, raw: Path) -> Scan:
    scan = Scan.of(path)
    name = joined(scan.entities, without=OF_SPACE)
    as_acquired = path.with_name(f"{name}_bold.nii.gz")
    mask = f"{stem(path).removesuffix(PREPROCESSED)}desc-brain_mask"
    confounds = f"{joined(scan.entities, without=(*OF_SPACE, 'echo'))}_desc-confounds"
    return replace(
        scan,
        events=events_of(raw / as_acquired.relative_to(root)) or events_of(as_acquired),
        mask=_first_present(path, f"{mask}.nii.gz", f"{mask}.nii"),
        confounds=_first_present(path, f"{confounds}_timeseries.tsv", f"{confounds}_regressors.tsv"),
    )


def _first_present(beside: Path, *names: str) -> Path | None:
    return next(filter(Path.exists, map(beside.with_name, names)), None)
