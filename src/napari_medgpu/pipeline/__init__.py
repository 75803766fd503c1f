"""Chains of operators, cohorts, and the workers that run them."""
