"""Rigid alignment of volumes of one contrast, by local phase."""
