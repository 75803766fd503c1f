"""A permutation test's maps, tables and methods text."""
