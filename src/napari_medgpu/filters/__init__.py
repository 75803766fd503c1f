"""Image operations that several fields need."""
