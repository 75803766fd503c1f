"""Real-time fMRI: each volume is analysed as it arrives."""
