"""`qcfuse estimate`: what fusion would gain on a log of requests, worked out without the model's weights.

`log` or `ragpulse` reads the requests, `finding` finds the passages in them, `replay` simulates the caches,
and `forecast` turns token counts into TTFT under load. `estimate` runs these steps and gives the verdict.
"""
