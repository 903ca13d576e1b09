"""Reads and writes tensors and plain data as bytes, without waiting for a GPU or for another rank."""
