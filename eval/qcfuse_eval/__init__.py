"""Datasets and benchmarks. Internal to QCFuse: use them through the `qcfuse` command."""
