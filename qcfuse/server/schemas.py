"""Request bodies and their limits. A field that is not here is refused, unless it is null."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from qcfuse.query import DEFAULT_MAX_TOKENS, DEFAULT_METHOD, DEFAULT_TOP_K

MAX_BODY_BYTES = 16 << 20
MAX_PASSAGES = 256
MAX_PASSAGE_CHARACTERS = 200_000
MAX_MESSAGES = 1024
MAX_TOKENS = 32768
MAX_METADATA_BYTES = 16 << 10


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def _small_json(metadata: dict[str, Any]) -> dict[str, Any]:
    """Metadata comes back in replies, so it must be able to."""
    if len(json.dumps(metadata, allow_nan=False, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"metadata may take {MAX_METADATA_BYTES} bytes at most")
    return metadata


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(
        isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content
    ):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


def _wrap_text(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


def _wrap_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1, max_length=512)]


class Document(Body):
    text: str = Field(min_length=1)
    title: str | None = Field(None, max_length=4096)
    id: Name | None = None
    metadata: Annotated[dict[str, Any], AfterValidator(_small_json)] = Field(default_factory=dict)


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
    method: str = DEFAULT_METHOD
    cache_salt: Name | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_parts)]
    reasoning_content: str | None = None
    """Taken so that a reply can be sent back as it came. Chat templates leave earlier thinking out."""


class StreamOptions(Body):
    include_usage: bool = False


class TextFormat(Body):
    type: Literal["text"]


class Chat(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1, le=MAX_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    stop: Annotated[list[Name], BeforeValidator(_wrap_list)] = Field(default_factory=list, max_length=16)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0, le=1 << 20)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.1, le=2)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    n: Literal[1] = 1
    response_format: TextFormat | None = None
    user: str | None = None
    """A label for the caller's own records."""

    documents: Passages | None = None
    query: str | None = Field(None, max_length=MAX_PASSAGE_CHARACTERS)
    top_k_documents: int = Field(DEFAULT_TOP_K, ge=1, le=MAX_PASSAGES)
    method: str = DEFAULT_METHOD
    ratio: float | None = Field(None, ge=0, le=1)
    on_miss: Literal["inline", "background"] = "background"
    cache_salt: Name | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
