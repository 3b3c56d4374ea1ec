"""The public data types that callers pass in and get back."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Passage:
    """Text to put before the question. The model sees its title and text, and nothing else."""

    text: str
    title: str | None = None
    id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Source(Passage):
    """A passage that was put in the prompt. `path` and `score` are None unless it was retrieved."""

    path: str | None = None
    score: float | None = None
    """Cosine similarity to the query."""


@dataclass(frozen=True)
class Plan:
    """The planner's decision on whether to load or to compute the cached passages."""

    loaded: int
    computed: int
    """Passages that ran through the model whole, because that was quicker than loading them."""
    fused_ms: float
    """The predicted time of the fastest way to fuse."""
    full_ms: float
    """The predicted time of a full prefill."""
    reason: str


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How a request was served, and how long it took."""

    prompt_tokens: int
    context_tokens: int
    """The passages' tokens: `recomputed_tokens` plus `reused_tokens`."""
    recomputed_tokens: int
    reused_tokens: int
    ratio: float | None = None
    """The ratio that was used, or None if no passage was fused. A default ratio may have been raised."""
    cached_prefix_tokens: int
    """Leading tokens whose KV came from the prefix cache. That KV is exact unless `resumed`."""
    resumed: bool = False
    """Whether a chat continued from the fused KV of its previous turn."""
    look_alike_tokens: int = 0
    """How many of the recomputed tokens were forced, whatever the ratio, because passages look alike."""
    found_tokens: int = 0
    """With `context="find"`: the tokens of the passages that were found."""
    chunk_hits: int
    chunk_misses: int
    tier_hits: dict[str, int]
    """Chunk hits by the tier that held the KV: "device", "cpu" or "disk"."""
    method_used: str
    fallback_reason: str | None
    """Why the request was not served as it asked, if it was not."""
    ttft_ms: float
    """From the call to the first token: the sum of `phases_ms`."""
    decode_tokens_per_s: float
    """0 if there was only one token."""
    phases_ms: dict[str, float]
    plan: Plan | None = None
    """None unless `on_miss` is "background" and a passage was cached."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A finished answer, with the passages that it was given and its statistics."""

    text: str
    reasoning: str
    """What a reasoning model thought before `text`."""
    finish_reason: str
    """Either "stop", if the model ended its answer, or "length", if `max_tokens` or the window cut it."""
    token_ids: list[int]
    prompt_token_ids: list[int]
    top_logprobs: list[dict[int, float]]
    """For each generated token, the likeliest ids and their log-probabilities, if asked for."""
    sources: list[Source]
    recomputed_positions: list[int]
    """Indices into `prompt_token_ids`."""
    stats: Stats


@dataclass(kw_only=True)
class IndexReport:
    """What `add` did. The first four fields count documents."""

    added: int = 0
    changed: int = 0
    unchanged: int = 0
    removed: int = 0
    chunks: int = 0
    """Distinct chunks in the added, changed and unchanged documents."""
    encoded: int = 0
    """Chunks whose KV was computed."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The files that could not be read, and why."""


@dataclass(frozen=True)
class Score:
    """How likely the model finds a given answer: the result of `QCFuse.score`."""

    token_ids: list[int]
    logprobs: list[float]
    """The log-probability of each token, given the prompt and the tokens before it."""
    sources: list[Source]
    stats: Stats
