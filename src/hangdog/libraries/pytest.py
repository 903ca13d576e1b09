"""Declares the packages of pytest and xdist, whose lines are never shown in place of the user's."""

from .base import Library

LIBRARY = Library(
    name="pytest",
    checked="9.2, with xdist 3.9",
    packages=("_pytest", "pytest", "pluggy", "xdist", "execnet"),
    is_plumbing=True,
)
