"""In each of SGLang's scheduler ranks: a method's turn before each step of decoding its request."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch

from qcfuse.cache.kv_cache import choose_budgets, free_memory
from qcfuse.engines.pipeline import LOOK_ALIKES, FusionTask
from qcfuse.engines.sglang import internals, protocol, radix_cache
from qcfuse.engines.sglang.support import KEY, REFRESHERS, has_job, job_text, open_store, why_unfused
from qcfuse.engines.sglang.worker import Stopwatch, Worker, explain, started
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.utils.trace import Trace

log = logging.getLogger(__name__)


# In each of SGLang's scheduler ranks: getting fusion ready, within SGLang's own start-up if it can.


_HEARTBEAT_S = 0.25


def set_memory_aside(runner: Any) -> None:
    """Hold the device tier's memory while SGLang sizes its pool, so that it is not the activations'."""
    with suppress(QCFuseError, torch.OutOfMemoryError):  # The worker will meet the cause again, and say it.
        if runner.device != "cuda" or why_unfused(runner.server_args):
            return
        device = torch.device("cuda", torch.cuda.current_device())
        (free, host), whole = free_memory(device), torch.cuda.mem_get_info(device)[1]
        room = max(1, free - round(whole * (1 - internals.get_schedule().mem_fraction_static)))
        budgets = runner.qcfuse_budgets = choose_budgets(open_store().settings, room, host, _ranks(runner))
        runner.qcfuse_aside = torch.empty(budgets.device + budgets.anchors, dtype=torch.uint8, device=device)


def _ranks(runner: Any) -> int:
    """Those that share the host's memory."""
    resolved = internals.resolving_view(runner.server_args)
    return resolved.tp_size * resolved.dp_size


def start_early(runner: Any) -> None:
    runner.qcfuse_aside = None
    with suppress(EngineError):
        worker_of(runner)


@contextmanager
def _seen_to_be_alive(scheduler: Any) -> Iterator[None]:
    """Hashing large weights from a slow disk takes longer than SGLang's watchdog waits."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            scheduler.feed_watchdog()

    threading.Thread(target=beat, name="qcfuse-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def worker_of(runner: Any) -> Worker:
    """`runner.qcfuse` holds the worker, or the reason why there can be none."""
    if not hasattr(runner, KEY):
        try:
            internals.require_hooks()
            if reason := why_unfused(runner.server_args):
                raise EngineError(reason)
            with _seen_to_be_alive(runner.qcfuse_scheduler):
                runner.qcfuse = Worker.start(runner, _ranks(runner))
        except Exception as error:
            known, parallel = isinstance(error, QCFuseError), internals.get_parallel()
            runner.qcfuse = str(error) if known else f"fusion failed with {error!r}"
            if not (parallel.tp_rank or parallel.pp_rank or parallel.dp_rank):
                log.warning("QCFuse is off, and requests run unfused: %s", runner.qcfuse, exc_info=not known)
    if isinstance(runner.qcfuse, str):
        raise EngineError(runner.qcfuse)
    return runner.qcfuse


def run_control_job(runner: Any, text: Any) -> protocol.JobReport:
    """Answer a control message, between two batches. An error of ours must not stop the scheduler."""
    try:
        return worker_of(runner).control(protocol.CONTROL.validate_json(text))
    except Exception as error:
        return protocol.JobReport(error=explain(error))


# In each of SGLang's scheduler ranks: the job that one of its requests carries, and the reply to it.


def reply(req: Any, report: protocol.JobReport) -> None:
    req.customized_info = {**(req.customized_info or {}), protocol.KEY: [report.model_dump_json()]}


def job_of(req: Any) -> protocol.Work | None:
    """None if it has none, or one that cannot be read. The caller is then told so."""
    if not hasattr(req, "qcfuse_job"):
        req.qcfuse_job = None
        try:
            if text := job_text(req.sampling_params.custom_params):
                req.qcfuse_job = protocol.WORK.validate_json(text)
        except Exception as error:
            reply(req, protocol.JobReport(error=explain(error)))
    return req.qcfuse_job


def task_of(req: Any, start: int, *, begins: bool = False) -> FusionTask | None:
    """The request's task, if it asks for fusion. Its KV is in the pool up to `start`.

    While it waits, its prefix may change, and passages that it lacked may be encoded. So until its first pass
    `begins`, a task that is out of date is made anew.
    """
    if not isinstance(job := job_of(req), protocol.Generate):
        return None
    task, resumed = getattr(req, protocol.KEY, None), radix_cache.fork_of(req) is not None
    if not hasattr(req, "qcfuse_passes"):
        undecided = task and task.loaded is None and not task.fallback_reason
        if not task or undecided or (task.cached_prefix, task.resumed) != (start, resumed):
            req.qcfuse = FusionTask(
                job.request, Trace(), start, job.request.prompt.extent.stop, resumed=resumed
            )
        if radix_cache.needs_prefill(req):
            req.qcfuse.fall_back(LOOK_ALIKES)
        if begins:
            req.qcfuse_passes = []
    return req.qcfuse


# In each of SGLang's scheduler ranks: which requests share a prefill, and what a fused one is charged.
#
# A fused pass runs every row of its batch through our attention. So it is decided here whether a request will
# be fused, and one that will shares its batch only with others that will.

_ORDINARY = "ordinary"


def _remaining(req: Any) -> range:
    """A prefix in host memory is still to be loaded, unless the request is between two of its chunks."""
    loading = 0 if req.kv.holds_kv else req.host_hit_length
    return range(req.prefix_len + loading, len(req.full_untruncated_fill_ids))


def _kind(runner: Any, req: Any) -> Hashable:
    """Only requests of one kind share a batch. One that has other work to do first is a kind of its own."""
    if not has_job(req):
        return _ORDINARY
    if (task := task_of(req, (positions := _remaining(req)).start)) is None:
        return req.rid
    if task.wants(positions) and task.loaded is None and (worker := started(runner)):
        try:
            worker.prepare(task, req.lora_id)
        except Exception as error:
            task.fall_back(explain(error))
    elif isinstance(reason := getattr(runner, "qcfuse", None), str):
        task.fall_back(reason)
    if not task.wants(positions):
        return _ORDINARY
    return ("fused", req.lora_id) if task.loaded else req.rid


@cache
def adder_for(scheduler: Any, base: Any) -> Any:
    runner = scheduler.tp_worker.model_runner

    class Adder(base):
        kind: Hashable = None
        """Of the requests in the batch."""

        def should_defer(self, req: Any) -> bool:
            kind = _kind(runner, req)
            if self.can_run_list and kind != self.kind:
                return True
            self.kind = kind
            return bool(super().should_defer(req))

        def add_one_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
            return self._add(super().add_one_req, req, *args, **kwargs)

        def add_chunked_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
            self.kind = _kind(runner, req)
            return self._add(super().add_chunked_req, req, *args, **kwargs)

        def _add(self, add: Callable[..., Any], req: Any, *args: Any, **kwargs: Any) -> Any:
            """It is charged only for the rows that it computes, if then all the rest of it fits."""
            if self.kind == _ORDINARY:
                return add(req, *args, **kwargs)
            positions, task = _remaining(req), getattr(req, "qcfuse", None)
            spared = task.rows_spared(positions) if task else 0
            if self.ceil_paged_tokens(len(positions)) - spared > (self.rem_chunk_tokens or positions.stop):
                spared = 0
            self._grant(spared)
            result = add(req, *args, **kwargs)
            if req not in self.can_run_list or req.extend_end < positions.stop:
                self._grant(-spared)
            elif task:
                task.spared = spared
            if req in self.can_run_list:
                scheduler.is_mixed_chunk = False
            return result

        def _grant(self, rows: int) -> None:
            self.rem_input_tokens += rows
            if self.rem_chunk_tokens is not None:
                self.rem_chunk_tokens += rows

    return Adder


# In each of SGLang's scheduler ranks: the forward pass of a prefill batch.


def _encode(runner: Any, req: Any) -> None:
    """Carry out a job that only has passages to encode."""
    if isinstance(job := job_of(req), protocol.Precompute):
        req.qcfuse_job = None
        try:
            reply(req, worker_of(runner).precompute(job, req.lora_id))
        except Exception as error:
            reply(req, protocol.JobReport(error=explain(error)))


def _fuse(
    runner: Any, batch: Any, reqs: Sequence[Any], tasks: Sequence[FusionTask | None], windows: Sequence[range]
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


def _report(runner: Any, req: Any, task: FusionTask) -> None:
    """Its prefill is done."""
    worker, outcome = started(runner), task.outcome()
    missing = list(
        map(
            task.request.prompt.chunks.index,
            task.pinned_entries.to_encode_later() if task.pinned_entries else (),
        )
    )
    phases_ms = task.trace.phases_ms
    off = isinstance(getattr(runner, protocol.KEY, None), str)
    reply(req, protocol.JobReport(prefill=outcome, phases_ms=phases_ms, missing=missing, off=off))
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
    tasks = [task_of(req, window.start, begins=True) for req, window in zip(reqs, windows, strict=False)]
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


# In each of SGLang's scheduler ranks: a method's turn before each step of decoding its request.


def refresh(runner: Any, batch: Any, reqs: Sequence[Any]) -> None:
    """A method that fails is named in the log, and its request is decoded over the KV as it stands."""
    worker, lengths = worker_of(runner), batch.extend_seq_lens_cpu or [1] * len(reqs)
    for req, length, end in zip(reqs, lengths, accumulate(lengths), strict=True):
        if (refresher := REFRESHERS.get(req)) is None or length > 1:
            continue
        if (position := int(batch.positions[end - 1])) >= len(refresher.prompt):
            try:
                worker.refresh(req, refresher, int(batch.input_ids[end - 1]), position)
            except Exception as error:
                explain(error)
                del REFRESHERS[req]
    worker.model.adapt(batch)
