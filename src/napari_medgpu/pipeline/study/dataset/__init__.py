"""What a BIDS dataset, or fMRIPrep's derivatives of one, holds."""
