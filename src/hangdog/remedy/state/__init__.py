"""`--resume`: follows a training so that each rank can save its own share at any time, and loads that again.

A `Session` has a `Part` for each object of the job. Tensors that only an update changes are read when they are needed.
All else is copied into a *mark* as each step begins. `store.agreement` explains how the two fit together.
"""


class CannotResume(RuntimeError):
    """There is a state, and it does not fit this job or is damaged."""
