"""A study's report: one HTML file that works offline."""
