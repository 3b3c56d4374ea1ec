"""Fusion inside stock SGLang. Three processes take part:

- the caller's: `client` sends jobs, in the terms of `wire`, to an SGLang that `launch` may have started;
- SGLang's HTTP server: `endpoint` turns a job into one of SGLang's own requests;
- each scheduler rank: `batch` finds the jobs in a forward pass, and `worker` runs the pipeline on `model`.

`plugin` puts the hooks in place, and `support` says which of SGLang's features are refused.
"""
