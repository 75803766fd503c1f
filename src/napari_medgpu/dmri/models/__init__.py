"""Signal models as equations."""
