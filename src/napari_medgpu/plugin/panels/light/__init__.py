"""Activity as light, in the viewer."""
