"""Renders reports, with one module for each output. Text from the job is never read as markup in any of them."""
