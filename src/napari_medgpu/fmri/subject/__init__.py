"""The linear model of one subject's runs, and its permutation test (docs/subject.md)."""
