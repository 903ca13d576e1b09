"""Reads the GPUs through NVML, and works out which process uses which."""
