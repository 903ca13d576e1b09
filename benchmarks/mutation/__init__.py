"""Plants faults in healthy training programs, and scores what hangdog says of each (docs/benchmarks.md)."""
