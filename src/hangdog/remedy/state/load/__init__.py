"""Finds the state that a training goes on from, checks it, and loads it into the job's objects."""
