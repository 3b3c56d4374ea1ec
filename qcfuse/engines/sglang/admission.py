"""In each of SGLang's scheduler ranks: which requests share a prefill, and what a fused one is charged.

A fused pass runs every row of its batch through our attention. So it is decided here whether a request will
be fused, and one that will shares its batch only with others that will.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from qcfuse.engines.sglang import jobs
from qcfuse.engines.sglang.support import has_job
from qcfuse.engines.sglang.worker import explain, started

_ORDINARY = "ordinary"


def _remaining(req: Any) -> range:
    """A prefix in host memory is still to be loaded, unless the request is between two of its chunks."""
    loading = 0 if req.kv.holds_kv else req.host_hit_length
    return range(req.prefix_len + loading, len(req.full_untruncated_fill_ids))


def _kind(runner: Any, req: Any) -> Hashable:
    """Only requests of one kind share a batch. One that has other work to do first is a kind of its own."""
    if not has_job(req):
        return _ORDINARY
    if (task := jobs.task_of(req, (positions := _remaining(req)).start)) is None:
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
