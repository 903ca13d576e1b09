"""Reads the job's process groups, and the collectives that each rank has issued in them."""
