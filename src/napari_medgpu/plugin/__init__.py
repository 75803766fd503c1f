"""The napari side: reader, writers, samples, panels, and the way between volumes and layers.

Importing this package needs no Qt; only the panels and the demo do.
"""
