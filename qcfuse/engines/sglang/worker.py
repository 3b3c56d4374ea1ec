"""In each of SGLang's scheduler ranks: the store, the planner and the pipeline, on SGLang's model."""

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

from qcfuse.cache.costs import Sizes
from qcfuse.cache.kv_cache import KVCache, choose_budgets, free_memory
from qcfuse.cache.planner import Planner
from qcfuse.cache.transfer import IODeadline
from qcfuse.engines.chunk_store import ChunkStore, warn_if_not_kept
from qcfuse.engines.pipeline import FusionTask, Pipeline
from qcfuse.engines.sglang import internals, protocol
from qcfuse.engines.sglang.model import SGLangModel
from qcfuse.engines.sglang.support import disk_deadline_s, open_store
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.fusion.correction import corrections_for
from qcfuse.fusion.encode import find_quant_scales
from qcfuse.fusion.interface import as_ids
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.refresh import Refresher
from qcfuse.model_profile import share_calibration
from qcfuse.models.spec import ModelSpec, choose_kv_dtype
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.utils.hashing import digest
from qcfuse_kernels.quantise import INT4

log = logging.getLogger(__name__)
T = TypeVar("T")


# Timing passes for the planner, without ever waiting for the device.


class Stopwatch:
    """It runs from when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float | None:
        """None while the device is still at work."""
        if not self._on_gpu:
            return self._end - self._start
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None

    def _now(self) -> Any:
        if not self._on_gpu:
            return perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event


Passes = Sequence[tuple[Stopwatch, float]]
"""Each with the share of it that counts."""


class PendingTimings:
    """Times that the planner is to learn once they are known."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Passes, Callable[[float], None]]] = deque()

    def add(self, passes: Passes, learn: Callable[[float], None]) -> None:
        self._waiting.append((passes, learn))
        self.settle()

    def settle(self) -> None:
        while self._waiting and self._waiting[0][0][-1][0].seconds() is not None:
            passes, learn = self._waiting.popleft()
            learn(sum(share * (watch.seconds() or 0) for watch, share in passes))


# In each of SGLang's scheduler ranks: the store, the planner and the pipeline, on SGLang's model.


_MAX_TICKETS = 4096
_MAX_ADAPTERS = 256


def explain(error: Exception) -> str:
    if isinstance(error, QCFuseError):
        log.warning("QCFuse: %s", error)
        return str(error)
    log.error("QCFuse failed", exc_info=error)
    return f"fusion failed with {error!r}"


def _on_every_rank(work: Callable[[], T]) -> T:
    """If `work` fails on any rank, all raise."""
    ranks, failure = internals.get_parallel().tp_group, None
    try:
        result = work()
    except Exception as error:
        failure = str(error) if isinstance(error, QCFuseError) else explain(error)
    for reason in ranks.all_gather_object(failure) if ranks.world_size > 1 else [failure]:
        if reason:
            raise EngineError(reason)
    return result


@dataclass
class Worker:
    """Every rank runs the same calls on it, and so reaches the same decisions."""

    spec: ModelSpec
    model: SGLangModel
    _store: Path
    _cache: KVCache
    _kv_dtype: torch.dtype
    _fingerprint: str
    _planner: Planner
    lessons: PendingTimings = field(default_factory=PendingTimings)
    _adapted: LRUCache[str, Pipeline] = field(default_factory=lambda: LRUCache(_MAX_ADAPTERS))
    _pending: LRUCache[str, Future[int]] = field(default_factory=lambda: LRUCache(_MAX_TICKETS))

    @classmethod
    def start(cls, runner: Any, ranks_on_host: int) -> "Worker":
        worker = _on_every_rank(lambda: cls._open(runner, ranks_on_host))
        worker.get_ready()
        return worker

    def get_ready(self) -> None:
        self._fingerprint = internals.get_parallel().tp_group.broadcast_object(self._fingerprint)
        self.model.check()
        self.model.capture_graphs()
        with self.model.in_step():
            if self._kv_dtype == INT4:
                self.model.quant_scales = find_quant_scales(self.model, PromptBuilder(self.spec).primer(None))
            self._planner.warm_up()
        log.info("QCFuse is on. %s", self._cache.budgets.description)

    @classmethod
    def _open(cls, runner: Any, ranks_on_host: int) -> "Worker":
        """All that needs no other rank. The first rank alone hashes the weights."""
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
        sizes = Sizes.of(spec, model.kv_spec.dtype, kv_dtype)
        planner = Planner(model, sizes, spec.context_window, cache.readers)
        return cls(spec, model, folder.path, cache, kv_dtype, fingerprint, planner)

    @cached_property
    def base(self) -> Pipeline:
        return self._pipeline(self.model, self._fingerprint)

    def _pipeline(self, model: SGLangModel, fingerprint: str) -> Pipeline:
        store = ChunkStore(model, self._cache, fingerprint, self._kv_dtype)
        corrections = corrections_for(model, self._store, fingerprint)
        return Pipeline(store, corrections, model.pool, self._planner, IODeadline(disk_deadline_s()))

    def _pipeline_of(self, adapter: str | None) -> Pipeline:
        """A LoRA adapter has KV of its own, named by its weights."""
        if adapter is None:
            return self.base
        weights = digest(self._fingerprint, self.model.fingerprint_of(adapter))
        if (key := adapter + weights) not in self._adapted:
            self._adapted[key] = self._pipeline(self.model.under(adapter), weights)
        return self._adapted[key]

    def control(self, job: protocol.Control) -> protocol.JobReport:
        if isinstance(job, protocol.Handshake):
            greeting = protocol.WorkerInfo(
                model=self.spec.name,
                signature=self.spec.signature(),
                kv_dtype=str(self._kv_dtype).removeprefix("torch."),
                memory=self._cache.budgets.description,
                sliding_limit=self.model.sliding_limit,
                corrects=bool(job.correction and self.base.corrections(*job.correction)),
                protocol=protocol.PROTOCOL,
            )
            return protocol.JobReport(greeting=greeting)
        with self.model.in_step():
            if isinstance(job, protocol.Forget):
                self._pending[job.ticket] = self._cache.forget(None if job.everything else job.passage_ids)
            return self._progress(job.ticket)

    def precompute(self, job: protocol.Precompute, adapter: str | None) -> protocol.JobReport:
        store = self._pipeline_of(adapter).store
        with self.model.in_step():
            self._pending[job.ticket] = store.precompute(
                job.chunks, job.encode_params, IODeadline(disk_deadline_s())
            )
            warn_if_not_kept(self._pending[job.ticket])
            return self._progress(job.ticket)

    def _progress(self, ticket: str) -> protocol.JobReport:
        """Of a job's work on the disk. Another replica's ticket has none here."""
        if ticket not in self._pending:
            return protocol.JobReport()
        if self.base.store.on_any_rank([not self._pending[ticket].done()])[0]:
            return protocol.JobReport(pending=True)
        # Ranks share a folder, so between them they remove every shard of what is forgotten.
        done = torch.tensor(float(self._pending.pop(ticket).result()))
        return protocol.JobReport(count=round(float(self.model.mean_over_ranks(done))))

    def prepare(self, task: FusionTask, adapter: str | None) -> None:
        self.lessons.settle()
        self._pipeline_of(adapter).prepare(task)

    def fuse(
        self, batch: Any, reqs: Sequence[Any], tasks: Sequence[FusionTask], windows: Sequence[range]
    ) -> Any:
        """The batch's output, or None if it is not fused after all."""
        read_up_to = [max(w.start, t.prompt.extent.start) for t, w in zip(tasks, windows, strict=True)]
        with self.model.pool_for(self._ordinary(reqs, windows), read_up_to) as (pool, ordinary):
            fused = replace(self._pipeline_of(reqs[0].lora_id), pool=pool).run(ordinary, tasks)
        self._cache.flush()
        if fused is None:
            return None
        computed, hidden = fused
        for req, window in zip(reqs, computed, strict=True):
            req.skip_radix_cache_insert |= window.source is not None
        blank = self.model.blank_row(self.spec.config.hidden_size)
        parts = (blank[:0] if hidden is None else hidden).split([len(window.rows) for window in computed])
        # A window with no rows is not its prompt's last, so SGLang throws its logits away.
        return self.model.output(batch, [part if len(part) else blank for part in parts])

    def refresh(self, req: Any, refresher: Refresher, token: int, position: int) -> None:
        """Before that token of the answer is decoded at that position."""
        if len(refresher.positions):
            changed = range(int(refresher.positions.min()), position + 1)
            window = PrefillWindow(refresher.prompt, self.model.slots(req, changed.stop), changed)
            with self.model.in_step(), self.model.pool_for([window], [position]) as (pool, (own,)):
                refresher.before(token, self._pipeline_of(req.lora_id).store.model, pool, own.slots)

    def prefill(
        self, batch: Any, reqs: Sequence[Any], windows: Sequence[range], own_pass: Callable[[], Any]
    ) -> Any:
        """The output of a batch that is not fused, from SGLang's `own_pass` if it has room for it."""
        schedule = internals.get_schedule()
        most = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
        was_spared = any((task := getattr(req, protocol.KEY, None)) and task.spared for req in reqs)
        if was_spared and sum(map(len, windows)) > most:
            ordinary = zip(reqs, self._ordinary(reqs, windows), strict=True)
            return self.model.output(batch, [self._in_parts(req, window, most) for req, window in ordinary])
        if reqs:
            self.model.adapt(batch)  # In place of our last pass.
        watch, output = Stopwatch(self.model.device), own_pass()
        watch.stop()
        if not batch.return_logprob:
            self.lessons.add([(watch, 1)], partial(self._planner.observe_ordinary, windows))
        return output

    def _in_parts(self, req: Any, window: PrefillWindow, most: int) -> Tensor:
        """The exact hidden states of a request that was admitted for fewer rows than it now needs."""
        model, positions, kept = self._pipeline_of(req.lora_id).store.model, window.positions, []
        wanted_from = min(req.qcfuse.wanted_from, positions.stop - 1)
        for part in (positions[start : start + most] for start in range(0, len(positions), most)):
            own = replace(window, positions=part, slots=window.slots[: part.stop])
            with self.model.pool_for([own], [part.start]) as (pool, windows):
                hidden = recompute(model, pool, windows)
            assert hidden is not None
            kept.append(hidden[max(0, wanted_from - part.start) :].clone())
        return torch.cat(kept)

    def _ordinary(self, reqs: Sequence[Any], windows: Sequence[range]) -> list[PrefillWindow]:
        return [
            PrefillWindow(
                as_ids(req.full_untruncated_fill_ids[: window.stop]),
                self.model.slots(req, window.stop),
                window,
            )
            for req, window in zip(reqs, windows, strict=True)
        ]


def started(runner: Any) -> Worker | None:
    found = getattr(runner, protocol.KEY, None)
    return found if isinstance(found, Worker) else None
