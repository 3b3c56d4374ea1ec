"""The benchmarks behind `qcfuse bench`. Each is a module's `measure`, and `qcfuse.cli.bench` lists them.

They share `harness` (the command, the model and the report), `servers` (child processes), `inputs` (made-up
text), `shapes` (random models) and `baselines` (stock Transformers and llama.cpp). `ttft_timer` takes the
measurements for `ttft`, and `check` is a correctness check that `scripts/gpu` runs.
"""
