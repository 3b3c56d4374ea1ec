"""What travels between the client and the plugin.

A job rides as one JSON string in the `custom_params` of `/v1/completions`, the only route on which
sglang-router passes them on. The reply is a stream of server-sent events, each holding a `Frame`.
"""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from qcfuse.engines.base import Chunk, Prefill, Prompt, Recipe, Request, Sampling, Step
from qcfuse.engines.sglang.hooks import KEY as KEY
from qcfuse.errors import RequestError
from qcfuse.fusion.methods import QueryAttention, Reuse, resolve_method
from qcfuse.fusion.select import Selector

PROTOCOL = 1

_SELECTORS: dict[str, Any] = {kind.__name__: kind for kind in (QueryAttention, Reuse)}

Owner = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Generate(BaseModel):
    op: Literal["generate"] = "generate"
    prompt: Prompt
    selector: tuple[str, dict[str, Any]] | None
    """A class's name and its settings."""
    ratio: float = Field(ge=0, le=1)
    recipe: Recipe
    on_miss: Literal["inline", "background"]
    sampling: Sampling

    @classmethod
    def of(cls, request: Request) -> "Generate":
        selector: Any = request.selector
        if selector is not None:
            if type(selector) not in _SELECTORS.values():
                raise RequestError(
                    f"Method {selector.name!r} is your own class, which SGLang's workers cannot run. "
                    "Use the transformers engine for it."
                )
            selector = (type(selector).__name__, asdict(selector))
        return cls(**{**vars(request), "selector": selector})

    def make_selector(self) -> Selector | None:
        if self.selector is None:
            return None
        kind, settings = self.selector
        if kind not in _SELECTORS:
            raise RequestError(f"There is no selector {kind!r}.")
        return resolve_method(TypeAdapter(_SELECTORS[kind]).validate_python(settings))


class Precompute(BaseModel):
    op: Literal["precompute"] = "precompute"
    chunks: list[Chunk]
    recipe: Recipe


class Forget(BaseModel):
    op: Literal["forget"] = "forget"
    owners: list[Owner]


class Hello(BaseModel):
    op: Literal["hello"] = "hello"


Job = Generate | Precompute | Forget | Hello
JOB: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="op")])


class Greeting(BaseModel):
    protocol: int
    model: str
    signature: str
    kv_dtype: str


class Report(BaseModel):
    """What the scheduler says of a job."""

    error: str | None = None
    greeting: Greeting | None = None
    count: int = 0
    prefill: Prefill | None = None
    phases_ms: dict[str, float] = Field(default_factory=dict)
    missing: list[int] = Field(default_factory=list)
    """Which of the prompt's chunks are still to be encoded."""


class Frame(BaseModel):
    report: Report | None = None
    """Comes in the first frame."""
    steps: list[Step] = Field(default_factory=list)
    last: bool = False
