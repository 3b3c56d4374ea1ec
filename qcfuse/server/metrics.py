"""Prometheus metrics. A cache helps hit rate and TTFT but not decoding, so each stands on its own."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from qcfuse.types import Stats


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"qcfuse_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str, first: float) -> Histogram:
            buckets = [first * 2**step for step in range(13)]
            return Histogram(f"qcfuse_{name}", meaning, ["method"], registry=self.registry, buckets=buckets)

        self.requests = counter("requests", "Replies to POST and DELETE requests.", "status")
        self.in_flight = Gauge("qcfuse_requests_in_flight", "Running or waiting.", registry=self.registry)
        self.cancelled = counter("cancelled", "Answers whose client left.")
        self._fallbacks = counter("fallbacks", "Answers with passages that fell back to ordinary prefill.")
        self._chunk_hits = counter("chunk_hits", "Passages whose KV was cached.")
        self._chunk_misses = counter("chunk_misses", "Passages whose KV was not.")
        self._tier_hits = counter("tier_hits", "Chunk hits, by where the KV was.", "tier")
        self._prefix_hits = counter("prefix_hit_tokens", "Prompt tokens that the exact prefix cache held.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens.")
        self._found = counter("found_tokens", "Prompt tokens that were found to be known passages.")
        self._ttft = histogram("ttft_seconds", "From a request's arrival to its first token.", 0.01)
        self._decode = histogram("decode_tokens_per_second", "An answer's rate after its first token.", 0.5)

    def chunk_counts(self) -> tuple[int, int]:
        """Hits and misses so far."""
        hits, misses = (
            self.registry.get_sample_value(f"qcfuse_chunk_{kind}_total") for kind in ("hits", "misses")
        )
        return int(hits or 0), int(misses or 0)

    def record(self, stats: Stats) -> None:
        self._fallbacks.inc(bool(stats.context_tokens and stats.fallback_reason))
        self._chunk_hits.inc(stats.chunk_hits)
        self._chunk_misses.inc(stats.chunk_misses)
        for tier, hits in stats.tier_hits.items():
            self._tier_hits.labels(tier).inc(hits)
        self._prefix_hits.inc(stats.cached_prefix_tokens)
        self._prompt_tokens.inc(stats.prompt_tokens)
        self._found.inc(stats.found_tokens)
        method = stats.method_used.partition(":")[0]  # Clients choose the settings, which have no bound.
        self._ttft.labels(method).observe(stats.ttft_ms / 1000)
        if stats.decode_tokens_per_s:
            self._decode.labels(method).observe(stats.decode_tokens_per_s)
