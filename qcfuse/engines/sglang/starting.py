"""In each of SGLang's scheduler ranks: getting fusion ready, within SGLang's own start-up if it can."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from qcfuse.engines.sglang import internals, wire
from qcfuse.engines.sglang.store import open_store
from qcfuse.engines.sglang.support import KEY, why_unfused
from qcfuse.engines.sglang.worker import Worker, explain
from qcfuse.errors import EngineError, QCFuseError
from qcfuse.kv.budgets import choose_budgets, free_memory

log = logging.getLogger(__name__)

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


def control(runner: Any, text: Any) -> wire.Report:
    """Answer a control message, between two batches. An error of ours must not stop the scheduler."""
    try:
        return worker_of(runner).control(wire.CONTROL.validate_json(text))
    except Exception as error:
        return wire.Report(error=explain(error))
