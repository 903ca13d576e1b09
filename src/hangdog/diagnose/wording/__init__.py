"""Puts the parts of a report into words."""
