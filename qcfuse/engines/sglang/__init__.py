"""Fusion inside stock SGLang, as a plugin. A job passes through three kinds of process:

1. The caller's: `client` sends a job, as `protocol` defines it, to an SGLang that `launch` may have started.
2. SGLang's HTTP server: `endpoint` passes the job on as a request or a control message. In find mode,
   `finding` attaches a job to SGLang's ordinary requests. `observer` logs and counts both.
3. Each scheduler rank: `scheduler` batches fused requests and takes over their prefill, and `worker` runs the
   pipeline on `model`, which uses `attention` and `staged_pool`. `radix_cache` keeps fused KV for later
   requests, and `grammars` compiles their grammars.

`plugin` installs the `hooks`, `internals` lists all that they need of SGLang, and `support` has the settings
and the options that turn fusion off. `cpu_platform` lets SGLang run on any CPU.
"""
