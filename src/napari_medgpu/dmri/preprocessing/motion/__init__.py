"""Head motion, eddy currents and dropped slices, found by predicting each volume from the others."""
