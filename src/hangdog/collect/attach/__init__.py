"""Collects evidence from a job that hangdog did not start, and that has no probe."""
