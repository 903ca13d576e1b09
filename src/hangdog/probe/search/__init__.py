"""Guesses what a thread could still do, from the objects and code that it can reach."""
