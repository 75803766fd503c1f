"""Brain extraction: the template's tissues are fitted to a head of any contrast."""
