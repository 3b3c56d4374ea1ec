"""The `Worker` of each scheduler rank, which runs the fusion pipeline on the model that SGLang has loaded."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor

from qcfuse.cache.costs import ModelSizes
from qcfuse.cache.kv_cache import KVCache, choose_budgets, free_memory
from qcfuse.cache.planner import Planner
from qcfuse.cache.transfer import IODeadline
from qcfuse.engines.chunk_store import ChunkStore, warn_on_write_failure
from qcfuse.engines.pipeline import FusionTask, Pipeline
from qcfuse.engines.sglang import internals, protocol
from qcfuse.engines.sglang.model import SGLangModel
from qcfuse.engines.sglang.support import disk_deadline_s, open_store
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.fusion.correction import make_correction_lookup
from qcfuse.fusion.encode import find_quant_scales
from qcfuse.fusion.interface import as_ids
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.refresh import DecodeRecomputer
from qcfuse.model_profile import share_calibration
from qcfuse.models.spec import ModelSpec, choose_kv_dtype
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.utils.hashing import digest
from qcfuse_kernels.quantise import INT4

log = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_TICKETS = 4096
_MAX_ADAPTERS = 256


class Stopwatch:
    """Times a pass from construction to `stop`. On a GPU it uses events, so that the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float | None:
        """The elapsed time, or None while the device is still working."""
        if not self._on_gpu:
            return self._end - self._start
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None

    def _now(self) -> Any:
        if not self._on_gpu:
            return perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event


TimedPasses = Sequence[tuple[Stopwatch, float]]
"""The forward passes of one prefill, each with the share of its time that belongs to that prefill."""


class PendingTimings:
    """A queue of timings, each of which goes to its callback once the device has finished its passes."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[TimedPasses, Callable[[float], None]]] = deque()

    def add(self, passes: TimedPasses, learn: Callable[[float], None]) -> None:
        self._waiting.append((passes, learn))
        self.settle()

    def settle(self) -> None:
        """Run the callbacks of the timings that are now known, in order."""
        while self._waiting and self._waiting[0][0][-1][0].seconds() is not None:
            passes, learn = self._waiting.popleft()
            learn(sum(share * (watch.seconds() or 0) for watch, share in passes))


def log_error(error: Exception) -> str:
    """Log an error, with a traceback if it is unexpected, and return a message for the caller."""
    if isinstance(error, QCFuseError):
        log.warning("QCFuse: %s", error)
        return str(error)
    log.error("QCFuse failed", exc_info=error)
    return f"fusion failed with {error!r}"


def _on_every_rank(work: Callable[[], T]) -> T:
    """Run `work` on this rank, and raise on all ranks if it fails on any."""
    group, failure = internals.get_parallel().tp_group, None
    try:
        result = work()
    except Exception as error:
        failure = str(error) if isinstance(error, QCFuseError) else log_error(error)
    for reason in group.all_gather_object(failure) if group.world_size > 1 else [failure]:
        if reason:
            raise EngineError(reason)
    return result


@dataclass
class Worker:
    """One rank's KV cache, planner and pipelines. All ranks make the same calls, and so decide alike."""

    spec: ModelSpec
    model: SGLangModel
    _store_path: Path
    _cache: KVCache
    _kv_dtype: torch.dtype
    _fingerprint: str
    _planner: Planner
    timings: PendingTimings = field(default_factory=PendingTimings)
    _lora_pipelines: LRUCache[str, Pipeline] = field(default_factory=lambda: LRUCache(_MAX_ADAPTERS))
    _disk_work: LRUCache[str, Future[int]] = field(default_factory=lambda: LRUCache(_MAX_TICKETS))

    @classmethod
    def start(cls, runner: Any, ranks_on_host: int) -> "Worker":
        worker = _on_every_rank(lambda: cls._open(runner, ranks_on_host))
        worker.finish_startup()
        return worker

    def finish_startup(self) -> None:
        """Do the part of start-up that needs all ranks: check the model, capture graphs and warm up."""
        self._fingerprint = internals.get_parallel().tp_group.broadcast_object(self._fingerprint)
        self.model.check()
        self.model.capture_graphs()
        with self.model.sync_errors():
            if self._kv_dtype == INT4:
                self.model.quant_scales = find_quant_scales(self.model, PromptBuilder(self.spec).primer(None))
            self._planner.warm_up()
        log.info("QCFuse is on. %s", self._cache.budgets.description)

    @classmethod
    def _open(cls, runner: Any, ranks_on_host: int) -> "Worker":
        """Do the part of start-up that needs no other rank. Only rank 0 hashes the weights."""
        config = runner.model_config
        spec = ModelSpec.find(config.model_path, config.revision, runner.server_args.download_dir)
        model, folder = SGLangModel(runner, spec), open_store(spec.name)
        if folder.settings.shared_store:
            share_calibration(folder.settings.shared_store, folder, spec)
        if model.device.type == "cuda":  # A batch may still be running, on another stream.
            torch.cuda.synchronize(model.device)
        budgets = getattr(runner, "qcfuse_budgets", None)
        budgets = budgets or choose_budgets(folder.settings, *free_memory(model.device), ranks_on_host)
        cache = KVCache.on_disk(folder.kv, folder.settings, model.device, budgets)
        kv_dtype = choose_kv_dtype(folder.settings.kv_dtype, model.kv_spec.dtype)
        fingerprint = "" if model.rank else spec.fingerprint()
        # SGLang can quantise weights as it loads them, which their files do not show.
        if config.quantization:
            fingerprint = digest(fingerprint, config.quantization)
        sizes = ModelSizes.of(spec, model.kv_spec.dtype, kv_dtype)
        planner = Planner(model, sizes, spec.context_window, cache.readers)
        return cls(spec, model, folder.path, cache, kv_dtype, fingerprint, planner)

    @cached_property
    def base_pipeline(self) -> Pipeline:
        """The pipeline for requests with no LoRA adapter."""
        return self._pipeline(self.model, self._fingerprint)

    def _pipeline(self, model: SGLangModel, fingerprint: str) -> Pipeline:
        store = ChunkStore(model, self._cache, fingerprint, self._kv_dtype)
        corrections = make_correction_lookup(model, self._store_path, fingerprint)
        return Pipeline(store, corrections, model.pool, self._planner, IODeadline(disk_deadline_s()))

    def _pipeline_of(self, adapter: str | None) -> Pipeline:
        """Return the pipeline for a LoRA adapter, whose KV entries are separate and named by its weights."""
        if adapter is None:
            return self.base_pipeline
        weights = digest(self._fingerprint, self.model.fingerprint_of(adapter))
        if (key := adapter + weights) not in self._lora_pipelines:
            self._lora_pipelines[key] = self._pipeline(self.model.with_lora(adapter), weights)
        return self._lora_pipelines[key]

    def control(self, job: protocol.ControlJob) -> protocol.JobReport:
        """Answer a handshake, start removing KV, or say how a ticket's disk work is going."""
        if isinstance(job, protocol.Handshake):
            info = protocol.WorkerInfo(
                model=self.spec.name,
                signature=self.spec.signature(),
                kv_dtype=str(self._kv_dtype).removeprefix("torch."),
                memory=self._cache.budgets.description,
                sliding_limit=self.model.sliding_limit,
                corrects=bool(job.correction and self.base_pipeline.corrections(*job.correction)),
                protocol=protocol.PROTOCOL,
            )
            return protocol.JobReport(greeting=info)
        with self.model.sync_errors():
            if isinstance(job, protocol.Forget):
                self._disk_work[job.ticket] = self._cache.forget(None if job.everything else job.passage_ids)
            return self._progress(job.ticket)

    def precompute(self, job: protocol.Precompute, adapter: str | None) -> protocol.JobReport:
        store = self._pipeline_of(adapter).store
        with self.model.sync_errors():
            self._disk_work[job.ticket] = store.precompute(
                job.chunks, job.encode_params, IODeadline(disk_deadline_s())
            )
            warn_on_write_failure(self._disk_work[job.ticket])
            return self._progress(job.ticket)

    def _progress(self, ticket: str) -> protocol.JobReport:
        """Report on a ticket's disk work. The ticket of another replica gets an empty report."""
        if ticket not in self._disk_work:
            return protocol.JobReport()
        if self.base_pipeline.store.on_any_rank([not self._disk_work[ticket].done()])[0]:
            return protocol.JobReport(pending=True)
        # Ranks share a folder, and any may remove any shard, so the mean is the number of entries.
        done = torch.tensor(float(self._disk_work.pop(ticket).result()))
        return protocol.JobReport(count=round(float(self.model.mean_over_ranks(done))))

    def prepare(self, task: FusionTask, adapter: str | None) -> None:
        self.timings.settle()
        self._pipeline_of(adapter).prepare(task)

    def fuse(
        self, batch: Any, reqs: Sequence[Any], tasks: Sequence[FusionTask], windows: Sequence[range]
    ) -> Any:
        """Run a fused pass and return the batch's output, or None if it cannot be fused after all."""
        read_up_to = [max(w.start, t.prompt.extent.start) for t, w in zip(tasks, windows, strict=True)]
        with self.model.pool_for(self._full_windows(reqs, windows), read_up_to) as (pool, full):
            fused = replace(self._pipeline_of(reqs[0].lora_id), pool=pool).run(full, tasks)
        self._cache.flush()
        if fused is None:
            return None
        computed, hidden = fused
        for req, window in zip(reqs, computed, strict=True):
            req.skip_radix_cache_insert |= window.source is not None
        blank = self.model.blank_row(self.spec.config.hidden_size)
        parts = (blank[:0] if hidden is None else hidden).split([len(window.rows) for window in computed])
        # A window with no rows is not its prompt's last, so SGLang discards the logits of its blank row.
        return self.model.output(batch, [part if len(part) else blank for part in parts])

    def recompute_while_decoding(
        self, req: Any, decode_recomputer: DecodeRecomputer, token: int, position: int
    ) -> None:
        """Let the method recompute some of the prompt's KV before `token` is decoded at `position`."""
        if len(decode_recomputer.positions):
            changed = range(int(decode_recomputer.positions.min()), position + 1)
            window = PrefillWindow(decode_recomputer.prompt, self.model.slots(req, changed.stop), changed)
            with self.model.sync_errors(), self.model.pool_for([window], [position]) as (pool, (staged,)):
                decode_recomputer.before(
                    token, self._pipeline_of(req.lora_id).store.model, pool, staged.slots
                )

    def prefill(
        self, batch: Any, reqs: Sequence[Any], windows: Sequence[range], sglang_pass: Callable[[], Any]
    ) -> Any:
        """Run an unfused batch with SGLang's `sglang_pass`, or in parts if it exceeds SGLang's token budget.

        It can exceed the budget if a request was admitted as fused, and then fell back.
        """
        schedule = internals.get_schedule()
        max_rows = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
        was_spared = any((task := getattr(req, protocol.KEY, None)) and task.skipped_rows for req in reqs)
        if was_spared and sum(map(len, windows)) > max_rows:
            pairs = zip(reqs, self._full_windows(reqs, windows), strict=True)
            return self.model.output(
                batch, [self._prefill_in_parts(req, window, max_rows) for req, window in pairs]
            )
        if reqs:
            self.model.prepare_lora(batch)  # Our last pass may have changed the LoRA set-up.
        stopwatch, output = Stopwatch(self.model.device), sglang_pass()
        stopwatch.stop()
        if not batch.return_logprob:
            self.timings.add([(stopwatch, 1)], partial(self._planner.observe_full_prefill, windows))
        return output

    def _prefill_in_parts(self, req: Any, window: PrefillWindow, max_rows: int) -> Tensor:
        """Prefill a window exactly, `max_rows` at a time, and return the hidden states that are needed."""
        model, positions, kept = self._pipeline_of(req.lora_id).store.model, window.positions, []
        outputs_from = min(req.qcfuse.outputs_from, positions.stop - 1)
        for part in (positions[start : start + max_rows] for start in range(0, len(positions), max_rows)):
            part_window = replace(window, positions=part, slots=window.slots[: part.stop])
            with self.model.pool_for([part_window], [part.start]) as (pool, windows):
                hidden = recompute(model, pool, windows)
            assert hidden is not None
            kept.append(hidden[max(0, outputs_from - part.start) :].clone())
        return torch.cat(kept)

    def _full_windows(self, reqs: Sequence[Any], windows: Sequence[range]) -> list[PrefillWindow]:
        return [
            PrefillWindow(
                as_ids(req.full_untruncated_fill_ids[: window.stop]),
                self.model.slots(req, window.stop),
                window,
            )
            for req, window in zip(reqs, windows, strict=True)
        ]


def running_worker(runner: Any) -> Worker | None:
    """Return the runner's worker if it is running, without trying to start it."""
    found = getattr(runner, protocol.KEY, None)
    return found if isinstance(found, Worker) else None
