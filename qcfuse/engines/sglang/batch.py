"""In each of SGLang's scheduler ranks: the forward pass of a batch that holds a job."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from qcfuse.engines.sglang import chats, wire
from qcfuse.engines.sglang.support import job_text
from qcfuse.engines.sglang.worker import explain, worker_of
from qcfuse.engines.task import Task
from qcfuse.errors import EngineError
from qcfuse.fusion.seam import wait_for
from qcfuse.trace import Trace


def _why_not_shared(batch: Any) -> str | None:
    """What another request in the batch needs that a pass over scattered rows cannot give."""
    needs = {
        "input embeddings": batch.input_embeds is not None or batch.replace_embeds is not None,
        "hidden states": batch.capture_hidden_mode and batch.capture_hidden_mode.need_capture(),
        "scoring": batch.token_indices_to_pool is not None or batch.multi_item_delimiter_indices is not None,
    }
    return next((f"a request in its batch needs {name}" for name, needed in needs.items() if needed), None)


def _reply(req: Any, report: wire.Report) -> None:
    req.customized_info = {**(req.customized_info or {}), wire.KEY: [report.model_dump_json()]}


def _report(task: Task) -> wire.Report:
    missing = [task.asked.prompt.chunks.index(chunk) for chunk in task.lease.missing] if task.lease else []
    return wire.Report(prefill=task.outcome(), phases_ms=task.trace.phases_ms, missing=missing)


def _task(runner: Any, req: Any, window: range) -> Task | None:
    """The request's task, if it asks for fusion. Any other job is carried out here and now."""
    if not hasattr(req, wire.KEY):
        req.qcfuse = None
        if text := job_text(req.sampling_params.custom_params):
            try:
                job = wire.JOB.validate_json(text)
                if isinstance(job, wire.Generate):
                    wanted_from, resumed = job.request.prompt.extent.stop, chats.fork_of(req) is not None
                    req.qcfuse = Task(job.request, Trace(), window.start, wanted_from, resumed=resumed)
                else:
                    _reply(req, worker_of(runner).control(job))
            except Exception as error:
                _reply(req, wire.Report(error=explain(error)))
    return req.qcfuse


def _fuse(
    runner: Any, batch: Any, reqs: Sequence[Any], due: Sequence[Task | None], windows: Sequence[range]
) -> Any:
    """The batch's output, or None to leave it to SGLang."""
    try:
        if reason := _why_not_shared(batch):
            raise EngineError(reason)
        worker = worker_of(runner)
        limit = worker.model.sliding_limit or worker.spec.context_window
        if max(window.stop for window in windows) > limit:
            raise EngineError(f"a request in its batch is longer than the model's window of {limit:,} tokens")
        return worker.prefill(batch, reqs, due, windows)
    except Exception as error:
        reason = explain(error)
        for failed in filter(None, due):
            failed.fall_back(reason)
        return None


def forward(runner: Any, batch: Any, reqs: Sequence[Any], ordinary: Callable[[], Any]) -> Any:
    """The batch's output. `ordinary` is SGLang's own pass. An error of ours must not stop the scheduler."""
    if not reqs:
        with suppress(EngineError):  # Each job will be told the reason.
            worker_of(runner)
        return ordinary()
    lengths = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    windows = [range(start, start + length) for start, length in lengths]
    tasks = [_task(runner, req, window) for req, window in zip(reqs, windows, strict=True)]
    due = [task if task and task.wants(window) else None for task, window in zip(tasks, windows, strict=True)]
    output = _fuse(runner, batch, reqs, due, windows) if any(due) else None
    if output is None:
        # The planner learns from a request that has a pass to itself.
        timed = tasks[0] if len(tasks) == 1 and tasks[0] and tasks[0].decision else None
        if timed:
            timed.trace.skip()
        output = ordinary()
        if timed:
            wait_for(batch.input_ids.device)
            timed.trace.lap("prefill")
    for req, task, window in zip(reqs, tasks, windows, strict=True):
        if task:
            task.alone &= len(tasks) == 1
            if window.start < len(task.request.prompt.tokens) <= window.stop and not req.output_ids:
                _reply(req, report := _report(task))
                req.cached_tokens += report.prefill.loaded(task.request.prompt) if report.prefill else 0
                with suppress(EngineError):
                    worker_of(runner).pipeline.learn(task)
    return output
