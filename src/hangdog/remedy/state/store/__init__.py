"""The saved states of `--resume`, as files. The ranks and the supervisor both use this, so it needs no torch.

    DIR/state/<session>.<n>/      one attempt at saving
        <part>-<digest>.shard     weights and optimizer state; of several ranks that hold a part, one writes it
        rank-<R>-<pid>.marks      what changes within a step: generators, schedulers, the place in the data
        rank-<R>.json             the rank's report: which update its tensors are at, and in which files
        manifest.json             written last, by a supervisor. Only this makes the folder a state

Ranks are compared by *update*, the number of calls of an optimizer that this process has finished.
"""

SIGNALS = ".signals"  # after a pid, in the probe's folder: a byte for each signal that the process has received
