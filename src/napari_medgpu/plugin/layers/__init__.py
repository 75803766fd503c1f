"""From volumes and results to layers, and back."""
