"""In each of SGLang's scheduler ranks: the job that one of its requests carries, and the reply to it."""

from typing import Any

from qcfuse.engines.pipeline import LOOK_ALIKES
from qcfuse.engines.sglang import chats, wire
from qcfuse.engines.sglang.support import job_text
from qcfuse.engines.sglang.worker import explain
from qcfuse.engines.task import Task
from qcfuse.trace import Trace


def reply(req: Any, report: wire.Report) -> None:
    req.customized_info = {**(req.customized_info or {}), wire.KEY: [report.model_dump_json()]}


def job_of(req: Any) -> wire.Work | None:
    """None if it has none, or one that cannot be read. The caller is then told so."""
    if not hasattr(req, "qcfuse_job"):
        req.qcfuse_job = None
        try:
            if text := job_text(req.sampling_params.custom_params):
                req.qcfuse_job = wire.WORK.validate_json(text)
        except Exception as error:
            reply(req, wire.Report(error=explain(error)))
    return req.qcfuse_job


def task_of(req: Any, start: int, *, begins: bool = False) -> Task | None:
    """The request's task, if it asks for fusion. Its KV is in the pool up to `start`.

    While it waits, its prefix may change, and passages that it lacked may be encoded. So until its first pass
    `begins`, a task that is out of date is made anew.
    """
    if not isinstance(job := job_of(req), wire.Generate):
        return None
    task, resumed = getattr(req, wire.KEY, None), chats.fork_of(req) is not None
    if not hasattr(req, "qcfuse_passes"):
        undecided = task and task.loaded is None and not task.fallback_reason
        if not task or undecided or (task.cached_prefix, task.resumed) != (start, resumed):
            req.qcfuse = Task(job.request, Trace(), start, job.request.prompt.extent.stop, resumed=resumed)
        if chats.needs_prefill(req):
            req.qcfuse.fall_back(LOOK_ALIKES)
        if begins:
            req.qcfuse_passes = []
    return req.qcfuse
