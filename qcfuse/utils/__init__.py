"""Helpers that know nothing of fusion: hashing, files, tracing, fair queues, the terminal and the CPU."""
