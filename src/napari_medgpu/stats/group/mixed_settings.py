"""Refusing a group whose maps were made with different settings, as when one subject was run again."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from napari_medgpu.core.known import Known
from napari_medgpu.errors import MedGPUError


def check_same_settings(members: Sequence[Known], names: Sequence[str], subjects: Sequence[int]) -> None:
    """Refuse maps whose records differ in a setting. A map without a record of it is not compared.

    Settings may differ within subjects if every subject has each of them, as in a paired comparison of two methods.
    """
    recorded = [_settings_of(member) for member in members]
    for setting in dict.fromkeys(name for settings in recorded for name in settings):
        holders: dict[str, list[int]] = defaultdict(list)
        for index, settings in enumerate(recorded):
            if setting in settings:
                holders[_as_text(settings[setting])].append(index)
        if len({frozenset(subjects[index] for index in indices) for indices in holders.values()}) > 1:
            by_count = sorted(holders, key=lambda value: len(holders[value]))
            rare, usual = (
                f"{value} for {names[holders[value][0]] or f'map {holders[value][0] + 1}'}"
                + (f" and {len(holders[value]) - 1:,} more" if len(holders[value]) > 1 else "")
                for value in (by_count[0], by_count[-1])
            )
            raise MedGPUError(
                f"The maps were made with different settings: {setting} is {rare}, but {usual}. "
                "Make them all with the same settings, or leave out those that differ."
            )


def _settings_of(known: Known) -> dict[str, Any]:
    """What the analysis that made a map recorded, and how the map and its scan were filtered."""
    settings: dict[str, Any] = {}
    for step in known.history:
        if isinstance(own := step.details.get("settings"), dict):
            settings |= {f"{name} of {step.by}": value for name, value in own.items()}
    has_settings = any("settings" in step.details for step in known.steps("analysed"))
    if has_settings:
        settings["denoising"] = bool(known.steps("denoised"))
    smoothed = known
    if "fwhm of fmri.subject_test" in settings:  # which counts the run's earlier smoothing
        since = takewhile(lambda step: step.action != "analysed", reversed(known.history))
        smoothed = Known(history=tuple(since))
    if has_settings or smoothed.smoothed_mm:
        settings["the smoothing in mm"] = smoothed.smoothed_mm
    return settings


def _as_text(value: Any) -> str:
    """Text that is equal for equal settings, whether or not they have been through a file."""
    if isinstance(value, dict):
        return ", ".join(f"{name}={_as_text(value[name])}" for name in sorted(value)) or "none"
    if isinstance(value, list | tuple):
        return ",".join(map(_as_text, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return "unset" if value is None else str(value)
