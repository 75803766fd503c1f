"""Carrying labels through the frames of a 4D scan."""
