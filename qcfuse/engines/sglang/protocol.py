"""The messages between the client and the plugin.

A job travels as one JSON string in the `custom_params` of `/v1/completions`, the only route on which
sglang-router passes them on. The reply is a stream of server-sent events, each holding a `Frame`.
"""

import base64
import uuid
from time import perf_counter
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, TypeAdapter

from qcfuse.engines.sglang.radix_cache import CHAT_KEY
from qcfuse.engines.sglang.support import KEY as KEY
from qcfuse.model_profile import CorrectionName
from qcfuse.outputs import PrefillInfo, TokenOutput
from qcfuse.prompt.tokens import Chunk
from qcfuse.request import EncodeParams, Request

PROTOCOL = 10
AUDITED_LIKELIEST = 1024
"""An audit scores only this many top tokens per position, since SGLang is slow to list a whole vocabulary."""

PassageId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class LogPosition(BaseModel):
    """The end of the removal log of the caller's store. `log` tells one store's log from another's."""

    log: Annotated[str, Field(pattern="^([0-9a-f]{16})?$")] = ""
    end: int = 0


class Generate(BaseModel):
    """A job that answers a request or, with `request.scored`, only scores those tokens."""

    op: Literal["generate"] = "generate"
    request: Request
    likeliest: Annotated[int, Field(ge=1)] | None = None
    """Score only this many top tokens at each position. The others get minus infinity."""
    mark: LogPosition = LogPosition()
    """A worker that has not applied the removals up to here serves nothing, and replies with `behind`."""


class _Ticketed(BaseModel):
    ticket: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """Identifies the job's disk work, which the scheduler does not wait for. See `Poll`."""


class Precompute(_Ticketed):
    """A job that encodes and stores chunks."""

    op: Literal["precompute"] = "precompute"
    chunks: list[Chunk]
    encode_params: EncodeParams
    later: bool = False
    """Whether only to queue the chunks for the background encoder."""


class Forget(_Ticketed):
    """A job that removes the KV of some passages, or of all."""

    op: Literal["forget"] = "forget"
    passage_ids: list[PassageId]
    everything: bool = False
    mark: LogPosition | None = None
    """Set to bring a worker up to this log position. `passage_ids` are then those removed after `since`."""
    since: int = 0


class Poll(BaseModel):
    """A job that asks whether an earlier job's disk work has finished."""

    op: Literal["poll"] = "poll"
    ticket: str


class Handshake(BaseModel):
    """A job that asks for the worker's `WorkerInfo`."""

    op: Literal["hello"] = "hello"
    correction: tuple[CorrectionName, tuple[int, ...]] | None = None
    """The name and the primer of a correction, to ask whether the worker can use it."""


QueuedJob = Generate | Precompute
"""Jobs that run the model, and so wait in the scheduler's queue, each as one of SGLang's requests."""
ControlJob = Forget | Poll | Handshake
"""Jobs that go to every rank as a control message."""
Job = QueuedJob | ControlJob
WORK: TypeAdapter[QueuedJob] = TypeAdapter(Annotated[QueuedJob, Field(discriminator="op")])
CONTROL: TypeAdapter[ControlJob] = TypeAdapter(Annotated[ControlJob, Field(discriminator="op")])
JOB: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="op")])


def as_custom_params(job: QueuedJob) -> dict[str, Any]:
    """Pack a job into `custom_params`. `CHAT_KEY` is separate, since prefix matching precedes job parsing."""
    request = job.request if isinstance(job, Generate) and job.request.fused_namespace else None
    chat = request and [request.fused_namespace, request.look_alikes_start, request.prompt.history]
    return {KEY: job.model_dump_json(), CHAT_KEY: chat}


class WorkerInfo(BaseModel):
    """A worker's answer to a `Handshake`."""

    protocol: int
    model: str
    signature: str
    kv_dtype: str
    memory: str = ""
    sliding_limit: int | None = None
    corrects: bool = False
    context_length: int | None = None
    unfused: str | None = None
    """Why the worker serves every request unfused, if it does."""


class JobReport(BaseModel):
    """The result of a job, apart from any generated tokens."""

    error: str | None = None
    refused: bool = False
    """Whether the `error` is the request's own fault."""
    greeting: WorkerInfo | None = None
    count: int = 0
    behind: int | None = None
    """The worker's position in the removal log, if that is too early for the job."""
    pending: bool = False
    """Whether the job's disk work is still going on."""
    prefill: PrefillInfo | None = None
    phases_ms: dict[str, float] = Field(default_factory=dict)
    missing: list[int] = Field(default_factory=list)
    """The indices of the prompt's spans whose chunks should be encoded in the background."""
    made_at: float = Field(default_factory=perf_counter)
    """When the report was made, on the host's clock, which rank 0 shares with the HTTP server."""
    fusion_disabled: bool = False
    """Whether the worker can fuse nothing until it is restarted."""


class Frame(BaseModel):
    """One event of a reply. Only the first has a `report`."""

    report: JobReport | None = None
    steps: list[TokenOutput] = Field(default_factory=list)
    scored: str | None = None
    """Log-probabilities, [scored tokens, vocabulary] in float32, as Base64."""
    last: bool = False

    def scores(self, request: Request) -> tuple[PrefillInfo | None, torch.Tensor]:
        """Decode the last frame of a request that has `scored` tokens."""
        data = torch.frombuffer(bytearray(base64.b64decode(self.scored or "")), dtype=torch.float32)
        return self.report.prefill if self.report else None, data.view(len(request.scored), -1)
