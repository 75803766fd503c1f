"""The files that an earlier run left under the same root.

Names alone do not tell whose a file is: `a_tfce_tstat1` may be of the root `a` or of the root `a_tfce`. So each image
records the ending that it was written under.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from napari_medgpu.core.known import Step
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load
from napari_medgpu.io.names import files_of

_WRITER = "randomise"
_ENDING = re.compile(
    r"(?P<map>(?:(?P<score>tfce|clustere|clusterm)_|(?:vox|tfce|clustere|clusterm)_(?:corrp|p)_"
    r"|glm_(?:pe|cope|varcope|sigmasqr)_|perm_)?(?P<label>[tf]stat\d+))"
    r"(?P<suffix>\.txt|\.(?:nii|hdr|img)(?:\.gz)?)"
)


def marked(volume: Volume, ending: str) -> Volume:
    """The map, with the ending of its name in its history."""
    step = Step("analysed", _WRITER, {"ending": ending})
    return replace(volume, known=replace(volume.known, history=(*volume.history, step)))


def stale_files(root: str, endings: Collection[str]) -> list[Path]:
    """The files of an earlier run that a run writing `endings` would not replace.

    Refuses a file in the way that is another root's, and one that would stay but that this command did not write.
    """
    start = Path(f"{root}_")
    written = [file for ending in endings for file in files_of(Path(f"{root}_{ending}"))]
    stale = []
    for file in sorted(start.parent.iterdir()) if start.parent.is_dir() else ():
        parts = _ENDING.fullmatch(file.name[len(start.name) :])
        if parts is None or not _is_same_file(file, Path(f"{root}_{parts[0]}")):
            continue
        # A text file has no record, so its contrast's statistic speaks for it.
        own = parts["label"] if parts["suffix"] == ".txt" else parts["map"]
        recorded = _recorded_ending(_images(root, own) if parts["suffix"] == ".txt" else [file])
        if any(map(file.samefile, written)):
            if recorded not in (None, own):
                raise MedGPUError(f"{file} is of a run with another root, and would be overwritten. Change -o.")
        elif recorded == own:
            stale.append(file)
        elif recorded is None and (not parts["score"] or _images(root, f"{parts['score']}_corrp_{parts['label']}")):
            raise MedGPUError(
                f"{file} is of an earlier run, by another program or release, and would be taken for this run's. "
                "Move or delete that run's files, or change -o."
            )
    return stale


def _is_same_file(file: Path, other: Path) -> bool:
    """Some file systems ignore the case of the root."""
    return file.name.casefold() == other.name.casefold() and other.is_file() and file.samefile(other)


def _images(root: str, ending: str) -> list[Path]:
    names = (Path(f"{root}_{ending}{suffix}") for suffix in (".nii.gz", ".nii", ".hdr", ".hdr.gz"))
    return list(filter(Path.is_file, names))


def _recorded_ending(images: list[Path]) -> str | None:
    for image in images:
        with suppress(MedGPUError):
            for step in load(image).history[-1:]:
                if step.by == _WRITER:
                    return step.details.get("ending")
    return None
