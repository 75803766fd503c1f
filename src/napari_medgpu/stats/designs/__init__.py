"""From tables, formulas and contrasts to a design."""
