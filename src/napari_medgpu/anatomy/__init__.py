"""Brain masks, bias fields and templates."""
