"""Measures whether the job is moving, cheaply enough to do so all the time."""
