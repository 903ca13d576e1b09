"""Launches the job, notices quiet, decides, stops and restarts.

The main thread owns all state and takes every decision. Whatever can block runs on another thread while it waits,
and passes on signals, in `lifecycle`. docs/architecture.md has the states and the threads.
"""
