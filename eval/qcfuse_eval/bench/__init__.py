"""The benchmarks behind `qcfuse bench`."""
