"""Watches a job's workers on a Ray cluster that was started before the job."""
