"""A generated model's fit, from the user's options to its maps."""
