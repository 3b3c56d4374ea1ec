"""Request bodies and their limits."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    WithJsonSchema,
    model_validator,
)

from qcfuse.fusion.registry import refuse_path_settings
from qcfuse.prompt.messages import check_text
from qcfuse.query import DEFAULT_TOP_K, ContextMode
from qcfuse.rag.files import MAX_METADATA_DEPTH, nests_too_deeply
from qcfuse.server.errors import SGLANG_HINT, is_no_op, would_change_the_answer

MAX_BODY_BYTES = 16 << 20
MAX_BODY_VALUES = 500_000
MAX_FIELDS = 128
MAX_LABEL_CHARACTERS = 4096
MAX_TOOLS = 256
MAX_SCHEMA_BYTES = 512 << 10
"""The limit on all tools together, and separately on an answer's schema."""
MAX_CHOICES = 128
MAX_PASSAGES = 256
MAX_PASSAGE_CHARACTERS = 200_000
MAX_MESSAGES = 1024
MAX_TOKENS = 32768
"""The most tokens in one answer. A request that asks for more is capped at this."""
MAX_METADATA_BYTES = 16 << 10


_TEXT = {"type": "text"}

# This only documents a message in OpenAPI. `as_messages` does the checking, for Python's callers too.
_MESSAGE = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"enum": ["user", "system", "developer", "assistant", "tool", "function"]},
        "content": {"type": ["string", "array", "null"]},
    },
}

MethodName = Annotated[str, AfterValidator(refuse_path_settings)]


class Body(BaseModel):
    """A strictly validated JSON object, in which null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:
            raise ValueError(f"an object may have {MAX_FIELDS} fields at most")
        return {name: value for name, value in data.items() if value is not None}


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Check that metadata is small and is valid JSON, since replies send it back."""
    if nests_too_deeply(metadata):
        raise ValueError(f"metadata may be nested {MAX_METADATA_DEPTH} deep at most")
    if len(json.dumps(metadata, allow_nan=False, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"metadata may take {MAX_METADATA_BYTES} bytes at most")
    return metadata


def _wrap_text(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


def _wrap_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"send one prompt at a time. {SGLANG_HINT.removesuffix('.')}")
        prompt = prompt[0]
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return prompt
    return check_text(prompt, "A prompt that is not a list of token ids")


def _bool_as_count(value: Any) -> Any:
    return (1 if value else None) if isinstance(value, bool) else value


def _not_zero(tokens: int) -> int:
    if not tokens:
        raise ValueError("give at least 1, or -1 for as many as there is room for")
    return tokens


TokenLimit = Annotated[int, Field(ge=-1, le=1 << 24), AfterValidator(_not_zero)]
Name = Annotated[str, Field(min_length=1, max_length=512)]
Label = Annotated[str, Field(max_length=MAX_LABEL_CHARACTERS)]
Tools = Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)]


class Document(Body):
    text: str = Field(min_length=1)
    title: Label | None = None
    id: Name | None = None
    metadata: Annotated[dict[str, Any], AfterValidator(_check_metadata)] = Field(default_factory=dict)
    # These are accepted so that a client can send a reply's sources back unchanged.
    path: Label | None = None
    score: float | None = None
    number: int | None = None


class Passage(Document):
    text: str = Field(max_length=MAX_PASSAGE_CHARACTERS)
    id: Name | int | None = None  # type: ignore[assignment]


Passages = Annotated[list[Annotated[Passage, BeforeValidator(_wrap_text)]], Field(max_length=MAX_PASSAGES)]


class AddDocuments(Body):
    documents: list[Annotated[Document, BeforeValidator(_wrap_text)]] = Field(
        min_length=1, max_length=MAX_PASSAGES
    )


class Forget(Body):
    documents: Passages


class Precompute(Forget):
    method: MethodName | None = None
    cache_salt: Name | None = None


class ClientBody(Body):
    """A body from an OpenAI client. Unknown fields are ignored, unless they would change the answer."""

    _unknown: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _drop_harmless_fields(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict) or len(data) > MAX_FIELDS:
            return validate(data)
        kept, unknown = {}, []
        for name, value in data.items():
            if name in cls.model_fields:
                kept[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif value is None or is_no_op(name, value):
                continue
            elif would_change_the_answer(name, cls.model_fields):
                kept[name] = value
            else:
                unknown.append(ascii(name[:80])[1:-1])
        body = validate(kept)
        body._unknown = tuple(unknown)  # noqa: SLF001
        return body

    @property
    def ignored(self) -> list[str]:
        """The names of the unknown fields that were ignored, including nested ones."""
        parts = ((name, part) for name, part in self if isinstance(part, ClientBody))
        return [*self._unknown, *(f"{name}.{field}" for name, part in parts for field in part.ignored)]


class StreamOptions(ClientBody):
    include_usage: bool = False


class ChunkOptions(StreamOptions):
    """The stream options of a chat or a completion, whose every chunk can carry the usage."""

    continuous_usage_stats: bool = False


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "auto"]


class GenerationFields(ClientBody):
    """The fields that every request to generate text has."""

    model: Label | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=512)]], BeforeValidator(_wrap_list)] = Field(
        default_factory=list, max_length=16
    )
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=1 << 20)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.1, le=2)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)

    context: ContextMode | None = None
    method: MethodName | None = None
    ratio: float | None = Field(None, ge=0, le=1)
    on_miss: Literal["inline", "background"] = "background"
    cache_salt: Name | None = None


ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Format = Annotated[
    dict[str, Any], BeforeValidator(lambda form: {"type": form} if isinstance(form, str) else form or _TEXT)
]


class Completion(GenerationFields):
    stream_options: ChunkOptions = ChunkOptions()
    n: ChoiceCount = 1
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    logprobs: Annotated[Annotated[int, Field(ge=0, le=20)] | None, BeforeValidator(_bool_as_count)] = None


class ChatFields(GenerationFields):
    """The fields that a chat shares with a request to the Responses API."""

    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Tools = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning_effort: Name | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    documents: Passages | None = None
    template: str | None = None
    query: str | None = Field(None, max_length=MAX_PASSAGE_CHARACTERS)
    top_k_documents: int = Field(DEFAULT_TOP_K, ge=1, le=MAX_PASSAGES)
    filter: dict[str, Any] | None = None
    min_score: float | None = None


class Chat(ChatFields):
    stream_options: ChunkOptions = ChunkOptions()
    messages: list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]] = Field(
        min_length=1, max_length=MAX_MESSAGES
    )
    n: ChoiceCount = 1
    logprobs: bool = False
    response_format: Format = _TEXT
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class Text(ClientBody):
    format: Format = _TEXT


class Reasoning(ClientBody):
    effort: Name | None = None


class Respond(ChatFields):
    """A request to the Responses API."""

    input: str | Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[Name] = Field(default_factory=list, max_length=64)
    metadata: Annotated[dict[str, Any], AfterValidator(_check_metadata)] = Field(default_factory=dict)
