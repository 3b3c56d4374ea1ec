"""The plugin's work in each of SGLang's scheduler ranks: start-up, batching and the forward pass.

The hooks call these functions with SGLang's `ModelRunner` (`runner`), `Req` (`req`) and `ForwardBatch`
(`batch`). An error in fusion must never stop the scheduler, so it is reported to the caller or the request
falls back to a full prefill.

A *job* is a message from the caller (`protocol.py`). One that runs the model travels in a `Req`, and any
other is a *control job*. A *task* is the state of one request's fusion, and each rank's *worker* runs the
tasks. State is kept on SGLang's own objects, in attributes whose names start with `qcfuse`.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch

from qcfuse.cache.kv_cache import choose_budgets, free_memory
from qcfuse.engines.pipeline import LOOK_ALIKES_REASON, FusionTask
from qcfuse.engines.sglang import internals, protocol, radix_cache
from qcfuse.engines.sglang.support import DECODE_RECOMPUTERS, KEY, has_job, job_text, open_store, why_unfused
from qcfuse.engines.sglang.worker import Stopwatch, Worker, log_error, running_worker
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.utils.trace import Trace

log = logging.getLogger(__name__)

_HEARTBEAT_S = 0.25
_ORDINARY = "ordinary"


# Starting the worker.


def reserve_device_memory(runner: Any) -> None:
    """Hold the memory of the device tier and anchors, so that SGLang's KV pool is sized without it."""
    with suppress(QCFuseError, torch.OutOfMemoryError):  # The worker will hit it again, and report it.
        if runner.device != "cuda" or why_unfused(runner.server_args):
            return
        device = torch.device("cuda", torch.cuda.current_device())
        (free, host), total = free_memory(device), torch.cuda.mem_get_info(device)[1]
        room = max(1, free - round(total * (1 - internals.get_schedule().mem_fraction_static)))
        budgets = runner.qcfuse_budgets = choose_budgets(
            open_store().settings, room, host, _host_ranks(runner)
        )
        runner.qcfuse_aside = torch.empty(budgets.device + budgets.anchors, dtype=torch.uint8, device=device)


def _host_ranks(runner: Any) -> int:
    """The number of ranks that share the host's memory."""
    resolved = internals.resolving_view(runner.server_args)
    return resolved.tp_size * resolved.dp_size


def start_early(runner: Any) -> None:
    """Start the worker during SGLang's start-up, so that the first job does not wait for it."""
    runner.qcfuse_aside = None  # Release what `reserve_device_memory` held.
    with suppress(EngineError):
        worker_of(runner)


@contextmanager
def _feeding_watchdog(scheduler: Any) -> Iterator[None]:
    """Keep SGLang's watchdog fed, since hashing large weights on a slow disk outlasts its timeout."""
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
    """Return the worker, starting it on first use. `runner.qcfuse` holds it, or why it cannot start."""
    if not hasattr(runner, KEY):
        try:
            internals.require_hooks()
            if reason := why_unfused(runner.server_args):
                raise EngineError(reason)
            with _feeding_watchdog(runner.qcfuse_scheduler):
                runner.qcfuse = Worker.start(runner, _host_ranks(runner))
        except Exception as error:
            known, parallel = isinstance(error, QCFuseError), internals.get_parallel()
            runner.qcfuse = str(error) if known else f"fusion failed with {error!r}"
            if not (parallel.tp_rank or parallel.pp_rank or parallel.dp_rank):
                log.warning("QCFuse is off, and requests run unfused: %s", runner.qcfuse, exc_info=not known)
    if isinstance(runner.qcfuse, str):
        raise EngineError(runner.qcfuse)
    return runner.qcfuse


def run_control_job(runner: Any, text: Any) -> protocol.JobReport:
    """Run a control job between two batches. Any error goes into the report."""
    try:
        return worker_of(runner).control(protocol.CONTROL.validate_json(text))
    except Exception as error:
        return protocol.JobReport(error=log_error(error))


# The job that a request carries, and the reply to it.


def attach_report(req: Any, report: protocol.JobReport) -> None:
    """Attach a report to the request. SGLang sends it to the HTTP server with the next output."""
    req.customized_info = {**(req.customized_info or {}), protocol.KEY: [report.model_dump_json()]}


def job_of(req: Any) -> protocol.QueuedJob | None:
    """Parse the request's job once. Return None if it has none, or an invalid one, which is reported."""
    if not hasattr(req, "qcfuse_job"):
        req.qcfuse_job = None
        try:
            if text := job_text(req.sampling_params.custom_params):
                req.qcfuse_job = protocol.WORK.validate_json(text)
        except Exception as error:
            attach_report(req, protocol.JobReport(error=log_error(error)))
    return req.qcfuse_job


def task_of(req: Any, start: int, *, begins: bool = False) -> FusionTask | None:
    """Return the request's `FusionTask`, if it asks for fusion. Its KV is in the pool up to `start`.

    While a request waits, its cached prefix may change and its missing passages may be encoded. So a stale
    task is replaced. The call with `begins`, at the first forward pass, is the last that may replace it.
    """
    if not isinstance(job := job_of(req), protocol.Generate):
        return None
    task, resumed = getattr(req, protocol.KEY, None), radix_cache.fork_of(req) is not None
    if not hasattr(req, "qcfuse_passes"):
        undecided = task and task.spans_to_load is None and not task.fallback_reason
        if not task or undecided or (task.cached_prefix, task.resumed) != (start, resumed):
            req.qcfuse = FusionTask(
                job.request, Trace(), start, job.request.prompt.extent.stop, resumed=resumed
            )
        if radix_cache.needs_full_prefill(req):
            req.qcfuse.fall_back(LOOK_ALIKES_REASON)
        if begins:
            req.qcfuse_passes = []  # Each pass adds its stopwatch, and this request's share of its tokens.
    return req.qcfuse


# Forming a prefill batch.


def _positions_left(req: Any) -> range:
    """The positions still to prefill, not counting a prefix that SGLang will load from host memory."""
    loading = 0 if req.kv.holds_kv else req.host_hit_length
    return range(req.prefix_len + loading, len(req.full_untruncated_fill_ids))


def _kind(runner: Any, req: Any) -> Hashable:
    """Decide whether a request will be fused, and return a key that all requests of a batch must share.

    A fused pass runs every row of its batch through our attention, so fused and ordinary requests never mix.
    A request that must first encode passages returns its own id, and so gets a batch to itself.
    """
    if not has_job(req):
        return _ORDINARY
    if (task := task_of(req, (positions := _positions_left(req)).start)) is None:
        return req.rid
    if task.needs_fusion(positions) and task.spans_to_load is None and (worker := running_worker(runner)):
        try:
            worker.prepare(task, req.lora_id)
        except Exception as error:
            task.fall_back(log_error(error))
    elif isinstance(reason := getattr(runner, "qcfuse", None), str):
        task.fall_back(reason)
    if not task.needs_fusion(positions):
        return _ORDINARY
    return ("fused", req.lora_id) if task.spans_to_load else req.rid


@cache
def adder_for(scheduler: Any, base: Any) -> Any:
    """Subclass SGLang's `PrefillAdder` to batch by `_kind`, and to budget only the rows that will run."""
    runner = scheduler.tp_worker.model_runner

    class Adder(base):
        kind: Hashable = None
        """The `_kind` of the requests in the batch."""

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
            """Add a request with SGLang's `add`, first raising the token budget by the rows that it skips.

            The raise stands only if the whole rest of the request then fits in this batch.
            """
            if self.kind == _ORDINARY:
                return add(req, *args, **kwargs)
            positions, task = _positions_left(req), getattr(req, "qcfuse", None)
            skipped = task.min_skipped_rows(positions) if task else 0
            if self.ceil_paged_tokens(len(positions)) - skipped > (self.rem_chunk_tokens or positions.stop):
                skipped = 0
            self._add_to_budget(skipped)
            result = add(req, *args, **kwargs)
            if req not in self.can_run_list or req.extend_end < positions.stop:
                self._add_to_budget(-skipped)
            elif task:
                task.skipped_rows = skipped
            if req in self.can_run_list:
                scheduler.is_mixed_chunk = False  # Keep decode rows out. `hooks.schedule` restores it.
            return result

        def _add_to_budget(self, rows: int) -> None:
            self.rem_input_tokens += rows
            if self.rem_chunk_tokens is not None:
                self.rem_chunk_tokens += rows

    return Adder


# Running a batch.


def _run_precompute_job(runner: Any, req: Any) -> None:
    """Encode the request's chunks and reply, if its job is a `Precompute`."""
    if isinstance(job := job_of(req), protocol.Precompute):
        req.qcfuse_job = None
        try:
            attach_report(req, worker_of(runner).precompute(job, req.lora_id))
        except Exception as error:
            attach_report(req, protocol.JobReport(error=log_error(error)))


def _fuse(
    runner: Any, batch: Any, reqs: Sequence[Any], tasks: Sequence[FusionTask | None], windows: Sequence[range]
) -> Any:
    """Run the batch as a fused pass and return its output, or return None to leave it to SGLang."""
    to_fuse = [
        task for task, window in zip(tasks, windows, strict=True) if task and task.needs_fusion(window)
    ]
    output, reason = None, "a request in its batch could not be fused"
    try:
        if to_fuse and all(task and not task.fallback_reason for task in tasks):
            worker = worker_of(runner)
            limit = worker.model.sliding_limit or worker.spec.context_window
            if max(window.stop for window in windows) > limit:
                raise EngineError(
                    f"a request in its batch is longer than the model's window of {limit:,} tokens"
                )
            output = worker.fuse(batch, reqs, list(filter(None, tasks)), windows)
    except Exception as error:
        reason = log_error(error)
    for task in to_fuse if output is None else ():
        task.fall_back(reason)
    return output


def _finish_prefill(runner: Any, req: Any, task: FusionTask) -> None:
    """Report a finished prefill, register any `DecodeRecomputer`, and queue its timing for the planner."""
    worker, outcome = running_worker(runner), task.outcome()
    to_encode = task.pinned_entries.to_encode_later() if task.pinned_entries else ()
    missing = list(map(task.request.prompt.chunks.index, to_encode))
    phases_ms = task.trace.phases_ms
    off = isinstance(getattr(runner, protocol.KEY, None), str)
    attach_report(
        req, protocol.JobReport(prefill=outcome, phases_ms=phases_ms, missing=missing, fusion_disabled=off)
    )
    req.cached_tokens += outcome.loaded(task.prompt)
    if decode_recomputer := task.decode_recomputer():
        DECODE_RECOMPUTERS[req] = decode_recomputer
    if worker and req.qcfuse_passes:
        worker.timings.add(req.qcfuse_passes, partial(worker.base_pipeline.learn, task))


def prefill(runner: Any, batch: Any, reqs: Sequence[Any], ordinary: Callable[[], Any]) -> Any:
    """Run a prefill batch, fused if possible, and return its output.

    `ordinary` runs SGLang's own pass. `reqs` has all of the batch's requests if any has a job, or else none.
    """
    if not reqs and not running_worker(runner):
        return ordinary()
    lengths = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    windows = [range(start, start + length) for start, length in lengths]
    for req in reqs:
        _run_precompute_job(runner, req)
    tasks = [task_of(req, window.start, begins=True) for req, window in zip(reqs, windows, strict=False)]
    stopwatch = Stopwatch(batch.positions.device)
    output = _fuse(runner, batch, reqs, tasks, windows) if reqs else None
    if output is None:
        worker = running_worker(runner)
        output = worker.prefill(batch, reqs, windows, ordinary) if worker else ordinary()
    stopwatch.stop()
    for req, task, window in zip(reqs, tasks, windows, strict=False):
        if task:
            task.skipped_rows = 0
        if task and not req.output_ids:
            req.qcfuse_passes.append((stopwatch, len(window) / sum(batch.extend_seq_lens_cpu)))
            if window.start < len(task.prompt.tokens) <= window.stop:
                _finish_prefill(runner, req, task)
    return output


def recompute_while_decoding(runner: Any, batch: Any, reqs: Sequence[Any]) -> None:
    """Before a decode step, recompute more cached tokens for each request whose method asks for that.

    A `DecodeRecomputer` that fails is logged and dropped.
    """
    worker, lengths = worker_of(runner), batch.extend_seq_lens_cpu or [1] * len(reqs)
    for req, length, end in zip(reqs, lengths, accumulate(lengths), strict=True):
        if (decode_recomputer := DECODE_RECOMPUTERS.get(req)) is None or length > 1:
            continue
        if (position := int(batch.positions[end - 1])) >= len(decode_recomputer.prompt):
            try:
                worker.recompute_while_decoding(
                    req, decode_recomputer, int(batch.input_ids[end - 1]), position
                )
            except Exception as error:
                log_error(error)
                del DECODE_RECOMPUTERS[req]
    worker.model.prepare_lora(batch)  # Those passes may have changed the batch's LoRA set-up.
