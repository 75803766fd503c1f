"""A module for each image format but DICOM, and what they share."""
