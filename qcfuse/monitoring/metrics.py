"""Prometheus metrics, and the summary of them that `qcfuse rollout` prints.

Hit rate, TTFT and decode rate are reported separately, since a cache helps only the first two.
"""

from collections.abc import Mapping
from typing import Any

import httpx
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.parser import text_string_to_metric_families

from qcfuse.errors import EngineError
from qcfuse.types import Stats


def method_label(name: str) -> str:
    """A method's name without its settings. Clients choose those, so they would make unbounded labels."""
    return name.partition(":")[0]


class Metrics:
    """QCFuse's metrics. Inside SGLang they also go to the multiprocess files behind its /metrics."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"qcfuse_{name}", meaning, labels, registry=self.registry)

        def histogram(
            name: str, meaning: str, first: float, count: int = 13, label: str = "method"
        ) -> Histogram:
            buckets = [first * 2**step for step in range(count)]
            return Histogram(f"qcfuse_{name}", meaning, [label], registry=self.registry, buckets=buckets)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"qcfuse_{name}", meaning, registry=self.registry, multiprocess_mode="livesum")

        self.requests = counter("requests", "Replies to POST and DELETE requests.", "status")
        self.in_flight = gauge("requests_in_flight", "Running or waiting.")
        self.ratio = gauge("default_ratio", "The ratio last served to a request that gave none.")
        self.cancelled = counter("cancelled", "Answers whose client left.")
        self._fallbacks = counter("fallbacks", "Answers with passages that fell back to ordinary prefill.")
        self._chunk_hits = counter("chunk_hits", "Passages whose KV was cached.")
        self._chunk_misses = counter("chunk_misses", "Passages whose KV was not.")
        self._tier_hits = counter("tier_hits", "Chunk hits, by where the KV was.", "tier")
        self._prefix_hits = counter("prefix_hit_tokens", "Prompt tokens that the exact prefix cache held.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens.")
        self._context = counter("context_tokens", "Prompt tokens that were passages.")
        self._recomputed = counter("recomputed_tokens", "Those of them that ran through the model.")
        self._found = counter("found_tokens", "Prompt tokens that were found to be known passages.")
        self._ttft = histogram("ttft_seconds", "From a request's arrival to its first token.", 0.01)
        self._decode = histogram("decode_tokens_per_second", "An answer's rate after its first token.", 0.5)
        self.audits_waiting = gauge("audit_waiting", "Audits that are waiting or running.")
        self.audits_skipped = counter("audit_skipped", "Audits that were drawn and not finished.", "reason")
        self._divergence = histogram("audit_divergence", "KL(full prefill || fused), nats a token.", 1e-4, 16)
        self._audited = counter("audit_tokens", "Answer tokens that were audited.", "method")
        self._same_tokens = counter("audit_same_tokens", "Those at which full prefill agrees.", "method")
        self._same_answers = counter("audit_same_answers", "Audits in which it always agrees.", "method")
        self.rollout_ttft = histogram(
            "rollout_ttft_seconds", "By the side of the rollout.", 0.01, label="side"
        )
        self._shadowed = counter("shadow_requests", "Exact requests that were run again in spare time.")
        self._shadow_tokens = counter("shadow_prompt_tokens", "Their prompt tokens.")
        self._shadow_reused = counter("shadow_reused_tokens", "Those of them that fusion would have reused.")
        self._shadow_seconds = counter("shadow_seconds", "Their time to the first token, either way.", "side")

    def total(self, name: str) -> float:
        """The sum of the samples of `qcfuse_{name}` over all labels."""
        samples = (sample for family in self.registry.collect() for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == f"qcfuse_{name}")

    def chunk_counts(self) -> tuple[int, int]:
        """Hits and misses so far."""
        return int(self.total("chunk_hits_total")), int(self.total("chunk_misses_total"))

    def record(self, stats: Stats) -> None:
        self._fallbacks.inc(bool(stats.context_tokens and stats.fallback_reason))
        self._chunk_hits.inc(stats.chunk_hits)
        self._chunk_misses.inc(stats.chunk_misses)
        for tier, hits in stats.tier_hits.items():
            self._tier_hits.labels(tier).inc(hits)
        self._prefix_hits.inc(stats.cached_prefix_tokens)
        self._prompt_tokens.inc(stats.prompt_tokens)
        self._context.inc(stats.context_tokens)
        self._recomputed.inc(stats.recomputed_tokens)
        self._found.inc(stats.found_tokens)
        method = method_label(stats.method_used)
        self._ttft.labels(method).observe(stats.ttft_ms / 1000)
        if stats.decode_tokens_per_s:
            self._decode.labels(method).observe(stats.decode_tokens_per_s)

    def record_shadow(self, tokens: int, reused: int, fused_s: float, exact_s: float) -> None:
        self._shadow_tokens.inc(tokens)
        self._shadow_reused.inc(reused)
        self._shadow_seconds.labels("fused").inc(fused_s)
        self._shadow_seconds.labels("exact").inc(exact_s)
        self._shadowed.inc()

    def record_audit(self, method: str, divergence: float, tokens: int, same: int) -> None:
        self._divergence.labels(method).observe(divergence)
        self._audited.labels(method).inc(tokens)
        self._same_tokens.labels(method).inc(same)
        self._same_answers.labels(method).inc(same == tokens)


def read_metrics(url: str, key: str | None) -> str:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        return httpx.get(f"{url.rstrip('/')}/metrics", headers=headers).raise_for_status().text
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).partition("\n")[0]
        raise EngineError(
            f"Cannot read the metrics at {url}: {cause}. SGLang needs --enable-metrics."
        ) from error


def summarise(metrics: str) -> dict[str, Any]:
    """Summarise a /metrics page, since the server's start. A figure with nothing to count yet is None."""
    try:
        samples = [s for family in text_string_to_metric_families(metrics) for s in family.samples]
    except ValueError as error:
        raise EngineError("The server's /metrics is not in Prometheus's format.") from error

    def total(name: str, side: str | None = None) -> float:
        named = (sample for sample in samples if sample.name == f"qcfuse_{name}")
        return sum(sample.value for sample in named if side in (None, sample.labels.get("side")))

    def divide(part: float, whole: float) -> float | None:
        return part / whole if whole else None

    audits = total("audit_divergence_count")
    timed = {side: total("rollout_ttft_seconds_count", side) for side in ("fused", "exact")}
    return {
        "shadowed": int(total("shadow_requests_total")),
        "reused_share": divide(total("shadow_reused_tokens_total"), total("shadow_prompt_tokens_total")),
        "speedup": divide(total("shadow_seconds_total", "exact"), total("shadow_seconds_total", "fused")),
        "audited": int(audits),
        "changed_share": divide(audits - total("audit_same_answers_total"), audits),
        "divergence": divide(total("audit_divergence_sum"), audits),
        "sides": {
            side: {"requests": int(n), "ttft_ms": divide(1000 * total("rollout_ttft_seconds_sum", side), n)}
            for side, n in timed.items()
        },
    }


def describe(summary: Mapping[str, Any]) -> str:
    lines = [
        f"The {side} side has a mean TTFT of {row['ttft_ms']:,.0f} ms, over {row['requests']:,} requests."
        for side, row in summary["sides"].items()
        if row["requests"]
    ]
    if summary["shadowed"]:
        lines.append(
            f"Of {summary['shadowed']:,} shadowed requests, fusion would have reused "
            f"{summary['reused_share']:.0%} of the prompt tokens. The first token would have come "
            f"{summary['speedup']:.2f} times as soon."
        )
    if summary["audited"]:
        lines.append(
            f"Of the answers that were audited ({summary['audited']:,}), {summary['changed_share']:.0%} "
            "differ between fusion and full prefill. "
            f"The mean divergence is {summary['divergence']:.3f} nats a token."
        )
    return "\n".join(lines) or "The server has timed and audited nothing yet."
