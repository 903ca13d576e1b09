"""Holds one parser for each format that can turn up in a log."""
