"""Linear models and permutation inference, for any field."""
