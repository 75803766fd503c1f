"""The panels of registration and anatomy."""
