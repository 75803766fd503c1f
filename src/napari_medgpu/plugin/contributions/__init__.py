"""What napari's manifest names, but for the panels."""
