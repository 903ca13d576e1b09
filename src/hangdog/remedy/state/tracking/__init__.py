"""Follows a healthy job: its optimizers' steps, its checkpoints and its exit, and pauses it while it is saved."""
