"""The sizes and times behind `qcfuse plan`."""
