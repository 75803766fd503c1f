"""The Viewer panel."""
