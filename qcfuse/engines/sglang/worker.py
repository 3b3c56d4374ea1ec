"""In each of SGLang's scheduler ranks: the forward pass of a batch that holds a job."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.model_executor.model_runner import ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel
from torch.nn.functional import pad

from qcfuse.config import DEFAULT_STORE
from qcfuse.engines.chunks import ChunkStore
from qcfuse.engines.pipeline import Pipeline
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.model import SGLangModel
from qcfuse.engines.sglang.support import job_text
from qcfuse.engines.task import Task
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.fusion.recompute import PrefillWindow
from qcfuse.models.spec import ModelSpec, choose_kv_dtype
from qcfuse.store.folder import StoreFolder
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.guard import Guard
from qcfuse.store.kv.tiers import Tiers
from qcfuse.trace import Trace

log = logging.getLogger(__name__)

_DEADLINE_S = 2.0
_WRITE_DEADLINE_FACTOR = 10


def _why_not_shared(batch: Any) -> str | None:
    """What another request in the batch needs that a pass over scattered rows cannot give."""
    needs = {
        "input embeddings": batch.input_embeds is not None or batch.replace_embeds is not None,
        "hidden states": batch.capture_hidden_mode and batch.capture_hidden_mode.need_capture(),
        "scoring": batch.token_indices_to_pool is not None or batch.multi_item_delimiter_indices is not None,
    }
    return next((f"a request in its batch needs {name}" for name, needed in needs.items() if needed), None)


class Worker:
    """Made at the first job. Every rank runs the same calls on it, and so reaches the same decisions."""

    def __init__(self, runner: Any) -> None:
        self.spec = ModelSpec.find(runner.model_config.model_path)
        self.model = SGLangModel(runner, self.spec)
        folder = StoreFolder(os.environ.get("QCFUSE_STORE", DEFAULT_STORE))
        settings = folder.settings.with_environment(os.environ)
        if not folder.exists():
            folder.save(settings.overridden(model=self.spec.name))
        self._deadline_s = float(os.environ.get("QCFUSE_DISK_DEADLINE", _DEADLINE_S))
        ranks = self.model.ranks
        tiers = Tiers(
            self.model.device,
            settings.device_budget or 0,
            (settings.cpu_budget or 0) // ranks,
            settings.eviction,
        )
        cache = KVCache(folder.kv, settings.disk_budget, settings.memory_budget // ranks, tiers)
        kv_dtype = choose_kv_dtype(settings.kv_dtype, self.model.geometry.dtype)
        self.store = ChunkStore(self.model, cache, self.spec.fingerprint(), kv_dtype)
        self._pipeline = Pipeline(self.store, self.model.pool, Guard(self._deadline_s))

    def control(self, job: wire.Precompute | wire.Forget | wire.Hello) -> wire.Report:
        if isinstance(job, wire.Hello):
            kv_dtype = str(self.store.geometry.dtype).removeprefix("torch.")
            greeting = wire.Greeting(
                protocol=wire.PROTOCOL,
                model=self.spec.name,
                signature=self.spec.signature(),
                kv_dtype=kv_dtype,
            )
            return wire.Report(greeting=greeting)
        store, guard = self.store, Guard(self._deadline_s * _WRITE_DEADLINE_FACTOR)
        if isinstance(job, wire.Precompute):
            return wire.Report(count=store.precompute(job.chunks, job.recipe, guard))
        # Ranks share a folder, so between them they remove every shard.
        removed = guard.wait(store.writer.submit(store.cache.forget, job.owners))
        store.check(guard)
        return wire.Report(count=round(float(self.model.mean_over_ranks(torch.tensor(float(removed or 0))))))

    def prefill(
        self, batch: Any, reqs: Sequence[Any], tasks: Sequence[Task | None], windows: Sequence[range]
    ) -> Any:
        """The batch's output, or None if it is to be prefilled in the ordinary way."""
        # Tokens come from the batch, since under overlapped scheduling the requests lag one behind.
        parts = batch.input_ids.cpu().long().split(batch.extend_seq_lens_cpu)
        ordinary = [
            PrefillWindow(pad(ids, (window.start, 0)), self.model.slots(req, window.stop), window)
            for req, window, ids in zip(reqs, windows, parts, strict=True)
        ]
        fused = self._pipeline.run(ordinary, tasks)
        self.store.writer.submit(self.store.cache.flush())
        if fused is None:
            return None
        computed, hidden = fused
        for req, window in zip(reqs, computed, strict=True):
            req.skip_radix_cache_insert |= window.source is not None
        blank = torch.zeros(
            1, self.spec.config.hidden_size, dtype=self.model.geometry.dtype, device=self.model.device
        )
        parts = (blank[:0] if hidden is None else hidden).split([len(window.rows) for window in computed])
        # A window with no rows is not its prompt's last, so SGLang throws its logits away.
        logits = self.model.logits(batch, [part if len(part) else blank for part in parts])
        return ModelRunnerOutput(logits_output=logits, can_run_graph=False)


def _worker(runner: Any) -> Worker:
    """`runner.qcfuse` holds the worker, or the reason why there can be none."""
    if not hasattr(runner, wire.KEY):
        try:
            runner.qcfuse = Worker(runner)
        except Exception as error:
            runner.qcfuse = _explain(error)
        ranks = get_parallel().tp_group
        if ranks.world_size > 1:
            reasons: list[Any] = [None] * ranks.world_size
            own = runner.qcfuse if isinstance(runner.qcfuse, str) else None
            torch.distributed.all_gather_object(reasons, own, group=ranks.cpu_group)
            runner.qcfuse = next(filter(None, reasons), runner.qcfuse)
    if isinstance(runner.qcfuse, str):
        raise EngineError(runner.qcfuse)
    return runner.qcfuse


def _explain(error: Exception) -> str:
    if isinstance(error, QCFuseError):
        log.warning("QCFuse: %s", error)
        return str(error)
    log.error("QCFuse failed", exc_info=error)
    return f"fusion failed with {error!r}"


def _reply(req: Any, report: wire.Report) -> None:
    req.customized_info = {**(req.customized_info or {}), wire.KEY: [report.model_dump_json()]}


def _report(task: Task) -> wire.Report:
    missing = [task.request.prompt.chunks.index(chunk) for chunk in task.lease.missing] if task.lease else []
    return wire.Report(prefill=task.outcome(), phases_ms=task.trace.phases_ms, missing=missing)


def _task(runner: Any, req: Any, window: range) -> Task | None:
    """The request's task, if it asks for fusion. Any other job is carried out here and now."""
    if not hasattr(req, wire.KEY):
        req.qcfuse = None
        if text := job_text(req.sampling_params.custom_params):
            try:
                job = wire.JOB.validate_json(text)
                if isinstance(job, wire.Generate):
                    req.qcfuse = Task(job.request, Trace(), window.start, job.request.prompt.extent.stop)
                else:
                    _reply(req, _worker(runner).control(job))
            except Exception as error:
                _reply(req, wire.Report(error=_explain(error)))
    return req.qcfuse


def forward(runner: Any, batch: Any, reqs: Sequence[Any]) -> Any:
    """The batch's output, or None to leave it to SGLang. An exception from here would stop the scheduler."""
    lengths = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    windows = [range(start, start + length) for start, length in lengths]
    tasks = [_task(runner, req, window) for req, window in zip(reqs, windows, strict=True)]
    due = [task if task and task.wants(window) else None for task, window in zip(tasks, windows, strict=True)]
    output = None
    if any(due):
        try:
            if reason := _why_not_shared(batch):
                raise EngineError(reason)
            worker = _worker(runner)
            limit, kind = worker.spec.window
            if max(window.stop for window in windows) > limit:
                raise EngineError(f"a request in its batch is longer than the model's {kind}")
            output = worker.prefill(batch, reqs, due, windows)
        except Exception as error:
            reason = _explain(error)
            for failed in filter(None, due):
                failed.fall_back(reason)
    for req, task, window in zip(reqs, tasks, windows, strict=True):
        if task and window.start < len(task.request.prompt.tokens) <= window.stop and not req.output_ids:
            _reply(req, _report(task))
    return output
