"""Reads the job's source files for what a stack does not show."""
