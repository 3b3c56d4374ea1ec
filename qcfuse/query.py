"""`Query`: a request as the caller gave it, validated before any heavy work. Imports no torch.

Metadata filters are here too. They compare values as text, so that "3" on the command line finds page 3.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, get_args

from xxhash import xxh3_64_intdigest

from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT, OnMiss, check_number
from qcfuse.errors import RequestError
from qcfuse.prompt.messages import Message, Question, as_messages, as_sources, check_text
from qcfuse.types import Source

if TYPE_CHECKING:
    from qcfuse.fusion.method_api import Selector
    from qcfuse.prompt.grammar import OutputFormat


DEFAULT_TOP_K = 5
MAX_FILTER_VALUES = 1024
_SCALAR = (str, int, float, type(None))

# These control `apply_chat_template` itself, or would replace what we pass to the template.
_RESERVED_TEMPLATE_KWARGS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations"),
    *("max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
    *("self", "tokenize", "tokenizer_kwargs", "truncation"),
}

Filter = Mapping[str, Any]
ContextMode = Literal["retrieve", "find", "none"]


def check_filter(wanted: Any) -> None:
    if not isinstance(wanted, Mapping) or not all(isinstance(name, str) for name in wanted):
        raise RequestError('filter must map metadata fields to values, as in {"page": [1, 2]}.')
    if sum(len(_listed(values)) or 1 for values in wanted.values()) > MAX_FILTER_VALUES:
        raise RequestError(f"filter may hold {MAX_FILTER_VALUES:,} values at most.")
    for name, values in wanted.items():
        if not all(isinstance(value, _SCALAR) for value in _listed(values)):
            raise RequestError(
                f"filter's field {name[:40]!r} must be a string, a number or a boolean, or a list of them."
            )


def metadata_hashes(metadata: Mapping[str, Any]) -> list[set[int]]:
    """For each metadata field, the hashes of its name paired with each of its values."""
    return [
        {_label(name, value) for value in _listed(values) if isinstance(value, _SCALAR)}
        for name, values in metadata.items()
    ]


def passes_filter(metadata: Mapping[str, Any], wanted: list[set[int]]) -> bool:
    """Whether the metadata has one value of each field of a filter, given as its `metadata_hashes`."""
    present = set().union(*metadata_hashes(metadata))
    return all(choices & present for choices in wanted)


def _listed(values: Any) -> Any:
    return values if isinstance(values, list | tuple | set | frozenset) else [values]


def _label(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return xxh3_64_intdigest(f"{len(name)} {name}{text}".encode(errors="surrogatepass"))


def check_tenant(tenant: str | None) -> str:
    if tenant == "":
        raise RequestError("The tenant is empty. Give a name, or leave it out.")
    return DEFAULT_TENANT if tenant is None else check_text(tenant, "The tenant")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `ask`, the command and the service. docs/python.md describes each."""

    passages: list[Source] | None = None  # None means that they are retrieved.
    query: str | None = None
    top_k: int = DEFAULT_TOP_K
    filter: Filter | None = None
    min_score: float | None = None
    method: "str | Selector" = DEFAULT_METHOD
    ratio: float | None = None  # None takes the ratio from the model's profile.
    max_tokens: int | None = None  # None lets an answer run to its end, or to the end of the model's window.
    temperature: float = 0.0
    top_logprobs: int = 0
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    on_miss: OnMiss = "inline"
    tenant: str = DEFAULT_TENANT
    kv_budget: int | None = None
    context: ContextMode = "retrieve"
    template: str | None = None

    def __post_init__(self) -> None:
        check_number(self.top_k, "top_k", 1, whole=True)
        if self.filter is not None:
            check_filter(self.filter)
        if self.min_score is not None:
            check_number(self.min_score, "min_score, a cosine similarity,", -1, 1)
        if self.ratio is not None:
            check_number(self.ratio, "ratio", 0, 1)
        if self.max_tokens is not None:
            check_number(self.max_tokens, "max_tokens", 1, whole=True)
        check_number(self.temperature, "temperature", 0)
        check_number(self.top_logprobs, "top_logprobs", 0, whole=True)
        if self.kv_budget is not None:
            check_number(self.kv_budget, "kv_budget, in tokens,", 2, whole=True)
        if self.query is not None and not check_text(self.query, "query").strip():
            raise RequestError("The query is empty. Leave it out to retrieve with the question.")
        if self.on_miss not in get_args(OnMiss):
            raise RequestError(f"There is no on_miss {self.on_miss!r}. Choose inline or background.")
        if self.context not in get_args(ContextMode):
            raise RequestError(f"There is no context {self.context!r}. Choose retrieve, find or none.")
        if self.template is not None:
            check_text(self.template, "template")
        if self.context != "retrieve" and (self.passages or self.query or self.template):
            raise RequestError(
                f"With context {self.context!r} the messages are used as they are. Leave out the context, "
                "or else the passages, query and template."
            )
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise RequestError("chat_template_kwargs must be a mapping of the template's variables.")
        if reserved := _RESERVED_TEMPLATE_KWARGS.intersection(self.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)!r}. Leave it out.")


OPTIONS = frozenset({"system", *(option.name for option in fields(Options))})


@dataclass(frozen=True, kw_only=True)
class Query(Options):
    """A question with its options, and the extra fields that only the service and the evaluation set."""

    messages: list[Message]
    raw: str | Sequence[int] | None = None
    """A completion's prompt, as text or token ids, in place of messages."""
    salt: str = ""
    audit_ceiling: float | None = None
    """Set if the audit controller chose `ratio`: the operator's ratio, or else 1. It caps the floors."""
    stop: Sequence[str] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # More fields of `SamplingParams`, by name.
    form: "OutputFormat | None" = None
    """The tools and schema for the answer. The model sees tools only if `chat_template_kwargs` has them."""
    scored: tuple[int, ...] = ()  # The tokens of a given answer, whose log-probabilities are wanted.

    @property
    def continues(self) -> bool:
        """Whether the answer continues the caller's text: a completion, or a prefilled assistant message."""
        return not self.messages or (
            self.messages[-1]["role"] == "assistant" and bool(self.messages[-1]["content"])
        )

    @classmethod
    def of(cls, question: Question, system: str | None = None, **options: Any) -> "Query":
        """Build a query from arguments as callers write them. An option that is None takes its default."""
        given = {name: value for name, value in options.items() if value is not None}
        messages = as_messages(question, system)
        given["tenant"] = check_tenant(given.get("tenant"))
        if "passages" in given:
            given["passages"] = as_sources(given["passages"])
        return cls(messages=messages, **given)
