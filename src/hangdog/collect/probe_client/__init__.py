"""Injects the probe into the job, reads what it writes, and asks it questions."""
