"""What travels between the client and the plugin.

A job rides as one JSON string in the `custom_params` of `/v1/completions`, the only route on which
sglang-router passes them on. The reply is a stream of server-sent events, each holding a `Frame`.
"""

import base64
import uuid
from time import perf_counter
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, TypeAdapter

from qcfuse.engines.sglang.radix_cache import CHAT
from qcfuse.engines.sglang.support import KEY as KEY
from qcfuse.model_profile import CorrectionName
from qcfuse.outputs import PrefillInfo, TokenOutput
from qcfuse.prompt.tokens import Chunk
from qcfuse.request import EncodeParams, Request

PROTOCOL = 10
AUDITED_LIKELIEST = 1024
"""An audit scores only so many tokens at each place, since SGLang is slow to list a whole vocabulary."""

PassageId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class LogPosition(BaseModel):
    """Where the log of removals of the caller's store ends."""

    log: Annotated[str, Field(pattern="^([0-9a-f]{16})?$")] = ""
    end: int = 0


class Generate(BaseModel):
    """With `request.scored` the job generates nothing, and reports the log-probabilities along them."""

    op: Literal["generate"] = "generate"
    request: Request
    likeliest: Annotated[int, Field(ge=1)] | None = None
    """Score only so many tokens at each place. The others get minus infinity."""
    mark: LogPosition = LogPosition()
    """A worker that has not caught up with it serves nothing, and says how far it is."""


class _Ticketed(BaseModel):
    ticket: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """Names its work on the disk, for which the scheduler does not wait."""


class Precompute(_Ticketed):
    op: Literal["precompute"] = "precompute"
    chunks: list[Chunk]
    encode_params: EncodeParams
    later: bool = False
    """Only queue them."""


class Forget(_Ticketed):
    op: Literal["forget"] = "forget"
    passage_ids: list[PassageId]
    everything: bool = False
    mark: LogPosition | None = None
    """Set to bring a worker up to this mark. The owners are then those that were removed `since`."""
    since: int = 0


class Poll(BaseModel):
    """Asks after a job whose work on the disk was still going on."""

    op: Literal["poll"] = "poll"
    ticket: str


class Handshake(BaseModel):
    op: Literal["hello"] = "hello"
    correction: tuple[CorrectionName, tuple[int, ...]] | None = None
    """A name and a primer, to ask whether it can use that."""


Work = Generate | Precompute
"""These run the model, so they wait in the scheduler's queue, each as one of SGLang's requests."""
Control = Forget | Poll | Handshake
"""These go to every rank as a control message."""
Job = Work | Control
WORK: TypeAdapter[Work] = TypeAdapter(Annotated[Work, Field(discriminator="op")])
CONTROL: TypeAdapter[Control] = TypeAdapter(Annotated[Control, Field(discriminator="op")])
JOB: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="op")])


def as_parameters(job: Work) -> dict[str, Any]:
    """For SGLang's scheduler, which looks into its radix cache before any job is read."""
    request = job.request if isinstance(job, Generate) and job.request.fused_namespace else None
    chat = request and [request.fused_namespace, request.resumes_before, request.prompt.history]
    return {KEY: job.model_dump_json(), CHAT: chat}


class WorkerInfo(BaseModel):
    protocol: int
    model: str
    signature: str
    kv_dtype: str
    memory: str = ""
    sliding_limit: int | None = None
    corrects: bool = False
    context_length: int | None = None
    unfused: str | None = None
    """Why it fuses nothing, if it does not."""


class JobReport(BaseModel):
    """What the scheduler says of a job."""

    error: str | None = None
    refused: bool = False
    """Whether the `error` is the request's own fault."""
    greeting: WorkerInfo | None = None
    count: int = 0
    behind: int | None = None
    """How far it has followed the log of removals, if that is not far enough for the job."""
    pending: bool = False
    """Set while the job's work on the disk goes on."""
    prefill: PrefillInfo | None = None
    phases_ms: dict[str, float] = Field(default_factory=dict)
    missing: list[int] = Field(default_factory=list)
    """Which of the prompt's spans are still to be encoded."""
    made_at: float = Field(default_factory=perf_counter)
    """By the clock of the host, which the first rank shares with the HTTP server."""
    off: bool = False
    """Set if it can fuse nothing until it is restarted."""


class Frame(BaseModel):
    report: JobReport | None = None
    """Comes in the first frame."""
    steps: list[TokenOutput] = Field(default_factory=list)
    scored: str | None = None
    """[scored, vocabulary] in float32, as Base64."""
    last: bool = False

    def scores(self, request: Request) -> tuple[PrefillInfo | None, torch.Tensor]:
        """Of the last frame, for a request that has `scored` tokens."""
        data = torch.frombuffer(bytearray(base64.b64decode(self.scored or "")), dtype=torch.float32)
        return self.report.prefill if self.report else None, data.view(len(request.scored), -1)
