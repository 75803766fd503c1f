"""Figures of results and maps, drawn with matplotlib and no display."""
