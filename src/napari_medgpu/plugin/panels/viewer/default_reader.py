"""Making this plugin the one that napari opens medical files with, without asking."""

from napari.plugins.utils import get_filename_patterns_for_reader
from napari.settings import get_settings

PLUGIN = "napari-medgpu"


def is_default() -> bool:
    chosen = get_settings().plugins.extension2reader
    patterns = _patterns()
    return bool(patterns) and all(chosen.get(pattern) == PLUGIN for pattern in patterns)


def set_default(wanted: bool) -> None:
    """napari saves the choice in its settings."""
    plugins = get_settings().plugins
    ours = dict.fromkeys(_patterns(), PLUGIN)
    chosen = plugins.extension2reader
    if wanted:  # ours come first, since napari takes the first of "*.gz" and "*.nii.gz"
        plugins.extension2reader = ours | {pattern: name for pattern, name in chosen.items() if pattern not in ours}
    else:
        plugins.extension2reader = {pattern: name for pattern, name in chosen.items() if ours.get(pattern) != name}


def _patterns() -> list[str]:
    """The reader's suffixes. napari's preferences, unlike its readers, mind the letter case."""
    suffixes = sorted(pattern for pattern in get_filename_patterns_for_reader(PLUGIN) if pattern.startswith("*."))
    upper = [pattern.upper() for pattern in suffixes]
    return list(dict.fromkeys([*suffixes, *upper, *(pattern.replace(".GZ", ".gz") for pattern in upper)]))
