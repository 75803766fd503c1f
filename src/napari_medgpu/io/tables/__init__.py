"""Text files and tables."""
