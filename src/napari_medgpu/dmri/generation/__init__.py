"""From a model's equations to code for both devices."""
