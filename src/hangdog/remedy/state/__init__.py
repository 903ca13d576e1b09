"""Saves a training's state when the supervisor asks, and loads it again. This serves `--resume` and `--rescue`.

The job's objects are either handed over, by `hangdog.resume()` or a framework (`tracked`), or found in memory when the
save is due (`save.discovered`). Either way each rank writes shards through `save.writer`, and a supervisor makes them
one state (`store`). A state of discovered objects is then exported as a plain file for the script to load.

Weights and optimizer state only change in an optimizer's update, so they are read when they are needed. All else is
small, and is copied into a *capture* as each step begins. `store.agreement` explains how the two fit together.

Each layer imports only those after it: entry, frameworks, hand_written, tracked, save and load, components, tracking,
tensors, store.
"""
