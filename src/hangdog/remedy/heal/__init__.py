"""Replaces the workers of a DataLoader and replays the batches that they owed, or says why not. This is `--heal`.

In the process that reads the loader, `loaders` hooks torch, `healer` leads, `obstacles` looks for a reason not to heal,
and `pool` ends and starts workers. In each worker, `worker` keeps in a `worker_status` what must be known after its
death.
"""
