"""In SGLang's HTTP server: a log line and our metrics for each request that asked for fusion."""

import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from qcfuse.engines.sglang import protocol
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.monitoring.rollout import Side
from qcfuse.outputs import PrefillInfo
from qcfuse.request import Request

log = logging.getLogger(__name__)


@dataclass
class ObservedRequest:
    """Follows one request to its end. Its log line holds nothing that the caller wrote, except the id."""

    request: Request | None
    """None if the request is on the exact side of the rollout."""
    metrics: Metrics
    on_report: Callable[[protocol.JobReport], object]
    on_answer: Callable[[PrefillInfo, Sequence[int]], object] | None = None
    side: Side | None = None
    """The request's side of the rollout, if it came through one of SGLang's own routes."""
    on_exact_answer: Callable[[Sequence[int]], object] | None = None
    _report: protocol.JobReport | None = None

    def take(self, reports: Sequence[str | None]) -> None:
        """Receive the scheduler's report, which comes with the first token."""
        for report in map(protocol.JobReport.model_validate_json, filter(None, reports)):
            self._report = report
            self.on_report(report)

    async def follow(self, outputs: AsyncGenerator[Any, None], state: Any) -> AsyncGenerator[Any, None]:
        """Relay SGLang's `outputs`. The end is recorded before the last, where callers may stop reading."""
        ended = False
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not ended and (ended := bool(output["meta_info"].get("finish_reason"))):
                        self._end(state, complete=output["meta_info"]["finish_reason"]["type"] != "abort")
                    yield output
        finally:
            if not ended:
                self._end(state, complete=False)

    def _end(self, state: Any, *, complete: bool) -> None:
        self.metrics.cancelled.inc(not complete)
        times, answer = state.time_stats, list(state.output_ids)
        # SGLang holds back the first token of an answer that is not streamed.
        if complete and self.side and (state.obj.stream or len(answer) == 1):
            self.metrics.rollout_ttft.labels(self.side).observe(times.first_token_time - times.created_time)
        if complete and self.on_exact_answer:
            self.on_exact_answer(answer)
        prefill = self._report and self._report.prefill
        if not (self._report and prefill and self.request) or self.request.is_shadow:
            return
        first_time = times.first_token_time if state.obj.stream else self._report.made_at
        decode_s = perf_counter() - first_time
        rate = (len(answer) - 1) / decode_s if len(answer) > 1 and decode_s > 0 else 0.0
        ttft_ms = 1000 * max(first_time - times.created_time, 0)
        stats = prefill.stats(self.request, {"engine": ttft_ms}, rate)
        self.metrics.record(stats)
        fields = {
            "id": ascii(state.obj.rid[:128]),
            "method": method_label(stats.method_used),
            "ratio": stats.ratio and round(stats.ratio, 3),
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": prefill.cached_prefix + prefill.loaded(self.request.prompt),
            "recomputed_tokens": stats.recomputed_tokens,
            "chunk_hits": stats.chunk_hits,
            "chunk_misses": stats.chunk_misses,
            "ttft_ms": round(ttft_ms),
            "reason": stats.fallback_reason and repr(stats.fallback_reason),
        }
        line = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        log.info("QCFuse %s a request: %s", "fused" if prefill.fused else "did not fuse", line)
        if complete and self.on_answer:
            self.on_answer(prefill, answer)
