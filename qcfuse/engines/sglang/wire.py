"""What travels between the client and the plugin.

A job rides as one JSON string in the `custom_params` of `/v1/completions`, the only route on which
sglang-router passes them on. The reply is a stream of server-sent events, each holding a `Frame`.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter
from pydantic_core import PydanticSerializationError, to_jsonable_python

from qcfuse.engines.base import Chunk, Prefill, Prompt, Recipe, Request, Sampling, Step
from qcfuse.engines.sglang.hooks import KEY as KEY
from qcfuse.errors import RequestError
from qcfuse.fusion.select import Selector
from qcfuse.methods.plugins import GROUP
from qcfuse.methods.registry import methods, rebuild, resolve_method, settings_of
from qcfuse.query import PLUGINS_VARIABLE

PROTOCOL = 1

Owner = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


def _class_name(selector: Selector) -> str:
    """A user's class has no module in it, since its file may be loaded under another name on each side."""
    kind = type(selector)
    return f"qcfuse.{kind.__qualname__}" if kind.__module__.startswith("qcfuse.") else kind.__qualname__


class Generate(BaseModel):
    op: Literal["generate"] = "generate"
    prompt: Prompt
    selector: tuple[str, dict[str, Any]] | None
    """A class's name and its settings."""
    ratio: float = Field(ge=0, le=1)
    recipe: Recipe
    on_miss: Literal["inline", "background"]
    sampling: Sampling
    scored: tuple[int, ...] = ()
    """With these the job generates nothing, and reports the log-probabilities along them."""

    @classmethod
    def of(cls, request: Request) -> "Generate":
        described = None
        if selector := request.selector:
            try:
                described = _class_name(selector), to_jsonable_python(settings_of(selector))
            except PydanticSerializationError as error:
                raise RequestError(
                    f"The settings of method {selector.name!r} must be JSON values to reach SGLang: {error}"
                ) from None
        return cls(**{**vars(request), "selector": described})

    def make_selector(self) -> Selector | None:
        """Only of a class that this process has registered: no code travels, and none is looked for."""
        if self.selector is None:
            return None
        kind, settings = self.selector
        known = [method for method in methods().values() if method and _class_name(method) == kind]
        if len(set(map(type, known))) != 1:
            raise RequestError(
                f"SGLang's worker has {'several selector classes' if known else 'no selector class'} called "
                f"{kind}. Name its file in ${PLUGINS_VARIABLE} or with --plugin, or install it under the "
                f"entry point group {GROUP}."
            )
        return resolve_method(rebuild(known[0], settings))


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
    scored: str | None = None
    """[scored, vocabulary] in float32, as Base64."""
    last: bool = False
