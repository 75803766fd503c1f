"""Aligning images, for any field."""
