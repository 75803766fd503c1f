"""A panel from an operator's declaration, and running it."""
