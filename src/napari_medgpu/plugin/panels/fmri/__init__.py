"""The panels for one subject's fMRI."""
