"""In each of SGLang's scheduler ranks: the store, the planner and the pipeline, on SGLang's model."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from sglang.srt.model_executor.model_runner import ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel
from torch.nn.functional import pad

from qcfuse.config import DEFAULT_STORE
from qcfuse.engines.chunks import ChunkStore, warn_if_not_kept
from qcfuse.engines.corrections import Corrections
from qcfuse.engines.pipeline import Pipeline
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.model import SGLangModel
from qcfuse.engines.sglang.support import check_arguments, disk_deadline_s
from qcfuse.engines.task import Task
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.fusion.recompute import PrefillWindow
from qcfuse.hashing import digest
from qcfuse.models.spec import ModelSpec, choose_kv_dtype
from qcfuse.planning.planner import Planner
from qcfuse.planning.sizes import Sizes
from qcfuse.store.folder import StoreFolder
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.guard import Guard

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_TICKETS = 4096


def explain(error: Exception) -> str:
    if isinstance(error, QCFuseError):
        log.warning("QCFuse: %s", error)
        return str(error)
    log.error("QCFuse failed", exc_info=error)
    return f"fusion failed with {error!r}"


def _on_every_rank(work: Callable[[], T]) -> T:
    """If `work` fails on any rank, all raise."""
    ranks, failure = get_parallel().tp_group, None
    try:
        result = work()
    except Exception as error:
        failure = explain(error)
    for reason in ranks.all_gather_object(failure) if ranks.world_size > 1 else [failure]:
        if reason:
            raise EngineError(reason)
    return result


class Worker:
    """Every rank runs the same calls on it, and so reaches the same decisions."""

    def __init__(self, runner: Any) -> None:
        fingerprint = get_parallel().tp_group.broadcast_object(_on_every_rank(lambda: self._open(runner)))
        self.model.check()
        self.store = ChunkStore(self.model, self._cache, fingerprint, self._kv_dtype)
        sizes = Sizes.of(self.spec, self.model.geometry.dtype, self._kv_dtype)
        planner = Planner(self.model, sizes, self.spec.context_window, self._cache.readers)
        corrections = Corrections(self.model, self._folder.path, fingerprint)
        self.pipeline = Pipeline(self.store, corrections, self.model.pool, planner, Guard(disk_deadline_s()))
        self._tickets = count()
        self._pending: LRUCache[int, Future[int]] = LRUCache(_MOST_TICKETS)
        with self.model.in_step():
            planner.warm_up()
        log.info(self._cache.budgets.description)

    def _open(self, runner: Any) -> str | None:
        """All that needs no other rank. The first rank alone hashes the weights, and returns their hash."""
        check_arguments(runner.server_args)
        config = runner.model_config
        self.spec = ModelSpec.find(config.model_path, config.revision, runner.server_args.download_dir)
        self.model = SGLangModel(runner, self.spec)
        folder = self._folder = StoreFolder(os.environ.get("QCFUSE_STORE", DEFAULT_STORE))
        settings = folder.settings.with_environment(os.environ)
        if not folder.exists():
            folder.save(settings.overridden(model=self.spec.name))
        self._cache = KVCache(folder.kv, settings, self.model.device, self.model.ranks)
        self._kv_dtype = choose_kv_dtype(settings.kv_dtype, self.model.geometry.dtype)
        if self.model.rank:
            return None
        # SGLang can quantise weights as it loads them, which their files do not show.
        fingerprint = self.spec.fingerprint()
        return digest(fingerprint, config.quantization) if config.quantization else fingerprint

    def control(self, job: wire.Precompute | wire.Forget | wire.Poll | wire.Hello) -> wire.Report:
        if isinstance(job, wire.Hello):
            greeting = wire.Greeting(
                protocol=wire.PROTOCOL,
                model=self.spec.name,
                signature=self.spec.signature(),
                kv_dtype=str(self._kv_dtype).removeprefix("torch."),
                memory=self._cache.budgets.description,
                sliding_limit=self.model.sliding_limit,
                corrects=bool(job.correction and self.pipeline.corrections.get(*job.correction)),
            )
            return wire.Report(greeting=greeting)
        ticket = job.ticket if isinstance(job, wire.Poll) else next(self._tickets)
        with self.model.in_step():
            if isinstance(job, wire.Precompute):
                self._pending[ticket] = self.store.precompute(
                    job.chunks, job.recipe, Guard(disk_deadline_s())
                )
                warn_if_not_kept(self._pending[ticket])
            elif isinstance(job, wire.Forget):
                self._pending[ticket] = self._cache.forget(None if job.everything else job.owners)
            if self.store.on_any_rank([not self._pending[ticket].done()])[0]:
                return wire.Report(ticket=ticket)
            # Ranks share a folder, so between them they remove every shard of what is forgotten.
            done = torch.tensor(float(self._pending.pop(ticket).result()))
            return wire.Report(count=round(float(self.model.mean_over_ranks(done))))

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
        fused = self.pipeline.run(ordinary, tasks)
        self.store.cache.flush()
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


def worker_of(runner: Any) -> Worker:
    """`runner.qcfuse` holds the worker, or the reason why there can be none."""
    if not hasattr(runner, wire.KEY):
        try:
            runner.qcfuse = Worker(runner)
        except Exception as error:
            runner.qcfuse = str(error) if isinstance(error, EngineError) else explain(error)
    if isinstance(runner.qcfuse, str):
        raise EngineError(runner.qcfuse)
    return runner.qcfuse
