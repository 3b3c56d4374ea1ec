"""What a running server's metrics say about fusion: what it would gain, and what it has gained."""

from collections.abc import Mapping
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from qcfuse.errors import EngineError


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
    """Since the server started. A figure is None until there is something to count."""
    try:
        samples = [own for family in text_string_to_metric_families(metrics) for own in family.samples]
    except ValueError as error:
        raise EngineError("The server's /metrics is not in Prometheus's format.") from error

    def total(name: str, side: str | None = None) -> float:
        named = (own for own in samples if own.name == f"qcfuse_{name}")
        return sum(own.value for own in named if side in (None, own.labels.get("side")))

    def over(part: float, whole: float) -> float | None:
        return part / whole if whole else None

    audits = total("audit_divergence_count")
    timed = {side: total("rollout_ttft_seconds_count", side) for side in ("fused", "exact")}
    return {
        "shadowed": int(total("shadow_requests_total")),
        "reused_share": over(total("shadow_reused_tokens_total"), total("shadow_prompt_tokens_total")),
        "speedup": over(total("shadow_seconds_total", "exact"), total("shadow_seconds_total", "fused")),
        "audited": int(audits),
        "changed_share": over(audits - total("audit_same_answers_total"), audits),
        "divergence": over(total("audit_divergence_sum"), audits),
        "sides": {
            side: {"requests": int(n), "ttft_ms": over(1000 * total("rollout_ttft_seconds_sum", side), n)}
            for side, n in timed.items()
        },
    }


def describe(summary: Mapping[str, Any]) -> str:
    lines = [
        f"The {side} side has a mean TTFT of {own['ttft_ms']:,.0f} ms, over {own['requests']:,} requests."
        for side, own in summary["sides"].items()
        if own["requests"]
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
