"""Defines the typed, versioned data that flows through hangdog: `Evidence` in, `Report` out.

Stored incidents must open in every later release, so fields are only ever added, with a default.
"""
