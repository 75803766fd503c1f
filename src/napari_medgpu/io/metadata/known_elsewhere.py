"""What an image's name, and other tools' headers and sidecars, tell of it."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_medgpu.core.known import Action, Frames, Known, Step
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.names import stem

ANOTHER_TOOL = "another tool"
ENTITY = re.compile(r"([a-z]+)-((?:[^\W_]|\+)+)")

_DEPTH = 3  # sub-*/ses-*/dwi
_FRAMES_BY_SUFFIX: dict[str, Frames] = {"bold": "time", "dwi": "diffusion"}
_SPM_SMOOTHING = re.compile(rb"conv ?\(([\d.]+), ?([\d.]+), ?([\d.]+)\)")
_AROMA_FWHM_MM = 6.0  # fMRIPrep smooths by this before ICA-AROMA
_DENOISED = re.compile(r"(?<!un)(?<!not)(?<!non)(?<!not.)(?<!non.)(?<!pre.)denoised|mppca|nordic|patch2self")


def entities_of(scan: Path) -> dict[str, str]:
    """Such as {"sub": "01", "run": "2"}, from its name or else from the folders above it."""
    named = {found[1]: found[2] for part in stem(scan).split("_") if (found := ENTITY.fullmatch(part))}
    if "sub" not in named:
        folders = [found for part in scan.parent.parts[-_DEPTH:] if (found := ENTITY.fullmatch(part))]
        named = {key: found[2] for key in ("sub", "ses") for found in folders if found[1] == key} | named
    return named


def with_name_and_sidecar(volume: Volume, path: Path, sidecar: Mapping[str, Any]) -> Volume:
    """Add what the name and the sidecar of the image `path` tell. Its own history, if it has one, is the whole."""
    known = volume.known
    suffix = stem(path).rpartition("_")[2].lower()
    entities = {**known.entities, **entities_of(path)}
    frames = known.frames or (_FRAMES_BY_SUFFIX.get(suffix) if volume.ndim == 4 else None)
    history = known.history
    if all(step.by == ANOTHER_TOOL for step in history):
        told = _told(stem(path), entities.get("desc", "").lower(), suffix, sidecar)
        history += tuple(step for step in told if not known.steps(step.action))
    return replace(volume, known=replace(known, entities=entities, frames=frames, history=history))


def told_by_description(description: bytes) -> Known:
    """SPM notes its smoothing in a header's description."""
    known = Known()
    for widths in _SPM_SMOOTHING.findall(description):
        if (fwhm := _width([width.decode() for width in widths])) is not None:
            known = known.after("smoothed", ANOTHER_TOOL, fwhm_mm=fwhm)
    return known


def _told(name: str, description: str, suffix: str, sidecar: Mapping[str, Any]) -> list[Step]:
    """By the conventions of fMRIPrep, XCP-D, QSIPrep and BIDS's derivatives."""
    done: dict[Action, dict[str, Any]] = {}
    if "preproc" in description and suffix in _FRAMES_BY_SUFFIX:
        done["motion-corrected"] = {}
    if sidecar.get("SkullStripped") is True:
        done["masked"] = {}
    if _DENOISED.search(name.lower()):  # of a BOLD run, the word means that confounds were regressed out
        done["cleaned" if suffix == "bold" and "denoised" in description else "denoised"] = {}
    if "aroma" in description or sidecar.get("NuisanceParameters") not in (None, "none"):
        done["cleaned"] = {}
    filters = " ".join(map(str, sidecar["SoftwareFilters"])) if isinstance(sidecar.get("SoftwareFilters"), dict) else ""
    if re.search("band.?pass|low.?pass", filters, re.IGNORECASE):
        done["band-passed"] = {}
    elif re.search("high.?pass", filters, re.IGNORECASE):
        done["detrended"] = {}
    if (fwhm := _width(sidecar.get("FWHM", sidecar.get("SmoothingFWHM")))) is not None:
        done["smoothed"] = {"fwhm_mm": fwhm}
    elif "smootharoma" in description:
        done["smoothed"] = {"fwhm_mm": _AROMA_FWHM_MM}
    elif re.search("(?<!un)(?<!no)smooth", description):
        done["smoothed"] = {}
    return [Step(action, ANOTHER_TOOL, details) for action, details in done.items()]


def _width(given: object) -> float | None:
    """The mean of one or several widths, if it is above 0."""
    try:
        widths = [float(str(width)) for width in (given if isinstance(given, list) else [given])]
    except ValueError:
        return None
    mean = sum(widths) / max(len(widths), 1)
    return mean if math.isfinite(mean) and mean > 0 else None
