"""Notices that the job has gone quiet, and examines it."""
