"""The real-time fMRI panel."""
