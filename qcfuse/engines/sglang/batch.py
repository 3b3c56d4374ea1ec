"""In each of SGLang's scheduler ranks: the forward pass of a prefill batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from qcfuse.engines.sglang import jobs, wire
from qcfuse.engines.sglang.starting import worker_of
from qcfuse.engines.sglang.support import REFRESHERS
from qcfuse.engines.sglang.timing import Stopwatch
from qcfuse.engines.sglang.worker import explain, started
from qcfuse.engines.task import Task
from qcfuse.errors import EngineError


def _encode(runner: Any, req: Any) -> None:
    """Carry out a job that only has passages to encode."""
    if isinstance(job := jobs.job_of(req), wire.Precompute):
        req.qcfuse_job = None
        try:
            jobs.reply(req, worker_of(runner).precompute(job, req.lora_id))
        except Exception as error:
            jobs.reply(req, wire.Report(error=explain(error)))


def _fuse(
    runner: Any, batch: Any, reqs: Sequence[Any], tasks: Sequence[Task | None], windows: Sequence[range]
) -> Any:
    """The batch's output, or None to leave it to SGLang."""
    due = [task for task, window in zip(tasks, windows, strict=True) if task and task.wants(window)]
    output, reason = None, "a request in its batch could not be fused"
    try:
        if due and all(task and not task.fallback_reason for task in tasks):
            worker = worker_of(runner)
            limit = worker.model.sliding_limit or worker.spec.context_window
            if max(window.stop for window in windows) > limit:
                raise EngineError(
                    f"a request in its batch is longer than the model's window of {limit:,} tokens"
                )
            output = worker.fuse(batch, reqs, list(filter(None, tasks)), windows)
    except Exception as error:
        reason = explain(error)
    for task in due if output is None else ():
        task.fall_back(reason)
    return output


def _report(runner: Any, req: Any, task: Task) -> None:
    """Its prefill is done."""
    worker, outcome = started(runner), task.outcome()
    missing = list(map(task.request.prompt.chunks.index, task.lease.to_encode_later() if task.lease else ()))
    phases_ms = task.trace.phases_ms
    off = isinstance(getattr(runner, wire.KEY, None), str)
    jobs.reply(req, wire.Report(prefill=outcome, phases_ms=phases_ms, missing=missing, off=off))
    req.cached_tokens += outcome.loaded(task.prompt)
    if refresher := task.refresher():
        REFRESHERS[req] = refresher
    if worker and req.qcfuse_passes:
        worker.lessons.add(req.qcfuse_passes, partial(worker.base.learn, task))


def prefill(runner: Any, batch: Any, reqs: Sequence[Any], ordinary: Callable[[], Any]) -> Any:
    """The batch's output. `ordinary` is SGLang's own pass. An error of ours must not stop the scheduler.

    There are `reqs` only if one of them has a job.
    """
    if not reqs and not started(runner):
        return ordinary()
    lengths = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    windows = [range(start, start + length) for start, length in lengths]
    for req in reqs:
        _encode(runner, req)
    tasks = [jobs.task_of(req, window.start, begins=True) for req, window in zip(reqs, windows, strict=False)]
    watch = Stopwatch(batch.positions.device)
    output = _fuse(runner, batch, reqs, tasks, windows) if reqs else None
    if output is None:
        worker = started(runner)
        output = worker.prefill(batch, reqs, windows, ordinary) if worker else ordinary()
    watch.stop()
    for req, task, window in zip(reqs, tasks, windows, strict=False):
        if task:
            task.spared = 0
        if task and not req.output_ids:
            req.qcfuse_passes.append((watch, len(window) / sum(batch.extend_seq_lens_cpu)))
            if window.start < len(task.prompt.tokens) <= window.stop:
                _report(runner, req, task)
    return output
