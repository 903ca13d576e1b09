"""`--heal`: replaces the workers of a DataLoader and replays the batches that they owed, or says why not.

In the process that reads the loader, `loaders` hooks torch, `healer` leads, `obstacles` looks for a reason not to, and
`pool` ends and starts workers. In each worker, `worker` keeps on a `board` what must be known after its death.
"""
