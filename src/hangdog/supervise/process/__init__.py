"""Starts, signals and ends the job's processes, and clears up after them."""
