"""Writes one rank's part of a state, and exports the plain file of `--rescue` from a saved state."""
