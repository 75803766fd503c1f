"""The names that napari gives layers, which images keep when they go from a layer to an operator."""

import re


def without_number(name: str) -> str:
    """napari tells apart layers of one name as "bold", "bold [1]" and so on."""
    return re.sub(r" \[\d+]$", "", name)
