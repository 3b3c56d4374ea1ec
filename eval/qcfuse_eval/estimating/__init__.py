"""`qcfuse estimate`: what fusion would gain on a log of requests, worked out with no weights."""
