"""The test over subjects."""
