"""Reads what the kernel shows of the job and the machine, in /proc and /sys."""
