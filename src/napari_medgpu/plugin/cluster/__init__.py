"""The clustering panel."""
