"""Runs the real command in real processes, forked from one that has done the slow imports.

Each line of input is a list of jobs to run at once, and each line of output is their results.
"""

import ctypes
import json
import os
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from functools import cache
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
NO_NAMESPACES = 77


def _watch_lines(kill_at, seen):
    """Count the lines of the store's code as they run, and die before the `kill_at`-th run of one."""

    def on_line(frame, event, _):
        if event == "line":
            line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            seen[line] = seen.get(line, 0) + 1
            if [line, seen[line]] == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    names = "rag/catalogue store/database store/folder store/kv_files store/kv_ledger"
    watched = tuple(f"/{name}.py" for name in names.split())
    assert all((Path(__file__).parents[1] / f"qcfuse{name}").exists() for name in watched)
    for settrace in (sys.settrace, threading.settrace):  # KV is written by a thread of its own.
        settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(watched) else None)


def _run(job, files):
    from qcfuse.cli import main

    os.dup2(files["output"].fileno(), 1)
    os.dup2(files["errors"].fileno(), 2)
    # In a user namespace of its own, root too has to obey permissions.
    if job.get("unprivileged") and os.geteuid() == 0 and ctypes.CDLL(None).unshare(_CLONE_NEWUSER):
        return NO_NAMESPACES
    if limit := job.get("file_size_limit"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    seen = {}
    if "kill_at" in job:
        _watch_lines(job["kill_at"], seen)
    sys.argv = ["qcfuse", *job["arguments"]]
    try:
        main()
    except SystemExit as exit_:
        sys.settrace(None)
        json.dump(seen, files["lines"])
        return exit_.code or 0


def _start(job):
    files = {name: tempfile.TemporaryFile("w+") for name in ("output", "errors", "lines")}  # noqa: SIM115
    if child := os.fork():
        return child, files
    status = 1
    try:
        status = _run(job, files)
    except BaseException:
        traceback.print_exc()
    finally:
        for file in (sys.stdout, sys.stderr, files["lines"]):
            file.flush()
        os._exit(status)


def _finish(job, child, files, started):
    if "kill_after_s" in job:
        time.sleep(job["kill_after_s"])
        os.kill(child, signal.SIGKILL)
    result = {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}
    result["seconds"] = time.monotonic() - started
    for name, file in files.items():
        with file:
            file.seek(0)
            result[name] = file.read()
    return result


def serve():
    # A fork copies no threads, so none may be relied on.
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_DEACTIVATE_ASYNC_LOAD="1")
    from transformers import LlamaForCausalLM  # noqa: F401

    from qcfuse import QCFuse  # noqa: F401
    from qcfuse.rag import corpus

    corpus.Embedder = cache(corpus.Embedder)
    corpus.Embedder(corpus.DEFAULT_EMBEDDER, "cpu")
    for line in sys.stdin:
        started = time.monotonic()
        running = [(job, *_start(job)) for job in json.loads(line)]
        print(json.dumps([_finish(*one, started) for one in running]), flush=True)
