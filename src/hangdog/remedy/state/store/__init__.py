"""Defines the files of a saved state. The ranks and the supervisor both use this package, so it needs no torch.

    DIR/state/<token>.<n>/        the nth save of one training in one attempt
        <group>-<digest>.shard    a part of the weights and optimizer state; of the ranks that hold it, one writes it
        rank-<R>-<pid>.marks      the rank's captures: generators, schedulers, the position in the data
        rank-<R>.json             the rank's report: which update its tensors are at, and in which files
        manifest.json             written last, by a supervisor. Only this makes the folder a state
        ranks-frozen-*.shard      added afterwards: frozen weights, of which the other shards have only checksums
    DIR/state/hangdog-training-<token>.json   what that training is: see `records`
    DIR/rescued.pt                the newest state of discovered objects, exported for `torch.load`

Ranks are compared by *update*, the number of calls of an optimizer that the process has finished. In the stored files,
`marks` are captures, `parts` are groups, and `doubts` are caveats.
"""

SIGNALS = ".signals"  # after a pid, in the probe's folder: a byte for each signal that the process has received
ALLOW_INEXACT = "HANGDOG_ALLOW_INEXACT"  # the variable by which the job learns of that option
DRILL = "HANGDOG_DRILL"  # likewise, until the drill has taken place
