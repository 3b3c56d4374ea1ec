"""What a prefill will cost: for `qcfuse plan`, and for deciding how to serve each request."""
