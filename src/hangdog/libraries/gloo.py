"""The Gloo backend."""

from .base import Library, Role

LIBRARY = Library(
    name="Gloo",
    checked="torch 2.13; 2.4 does not name its threads",
    native_threads={"pt_gloo": Role.COMMUNICATION, "gloo_": Role.HOUSEKEEPING},
)
