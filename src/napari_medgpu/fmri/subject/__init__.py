"""The linear model of one subject's runs, and its permutation test (docs/methods/subject.md)."""
