"""Evaluation, benchmarks and capacity planning. Internal to QCFuse: use them through the `qcfuse` command.

`quality` evaluates answers, `bench` measures speed, and `data` gives both their questions. `planning` is
`qcfuse plan`, and `estimating` is `qcfuse estimate`. `machine`, `plots` and `tables` are shared helpers.
"""
