"""Fusion inside stock SGLang. Three kinds of process take part:

- the caller's: `client` sends jobs, in the terms of `wire`, to an SGLang that `launch` may have started;
- SGLang's HTTP server: `endpoint` passes a job on, as a request or a control message, `finding` gives
  SGLang's own requests a job, and `observer` logs and counts them;
- each scheduler rank: `admission` keeps fused requests in batches of their own, `batch` finds the jobs in a
  forward pass, and `worker` runs the pipeline on `model`.

`plugin` puts the `hooks` in place. `internals` lists all that we need of SGLang, and `support` says under
which of its options nothing is fused.
"""
