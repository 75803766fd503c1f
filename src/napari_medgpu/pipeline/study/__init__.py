"""A whole study, from a BIDS dataset to the group's maps and a report."""
