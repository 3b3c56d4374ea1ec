"""The benchmarks behind `qcfuse bench`. Each module's `measure` is a case for `harness`."""
