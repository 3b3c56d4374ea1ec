"""The SGLang engine as its caller sees it: an HTTP client of an SGLang worker or router."""

import json
import logging
import os
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import torch
from pydantic_core import PydanticSerializationError

from qcfuse.engines.sglang import protocol
from qcfuse.engines.sglang.launch import LaunchedServer
from qcfuse.errors import EngineError, RequestError
from qcfuse.fusion.interface import KVSpec
from qcfuse.fusion.select import ScoredPrompt
from qcfuse.models.spec import ModelSpec
from qcfuse.outputs import PrefillInfo, ScoredLogprobs, TokenStream
from qcfuse.prompt.tokens import Chunk, ContextWindow
from qcfuse.request import EncodeParams, Request
from qcfuse.store.passage_tables import RemovalLog
from qcfuse.utils.hashing import digest
from qcfuse.utils.trace import Trace

log = logging.getLogger(__name__)

_KEY_VARIABLE = "QCFUSE_SGLANG_API_KEY"
_TIMEOUT = httpx.Timeout(600, connect=10)
_MAX_TRIES = 3


def _error_message(reply: str) -> str:
    try:
        body = json.loads(reply)
        return str(body.get("error", body)["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return reply[:300]


def _affinity(request: Request) -> str:
    """A dummy prompt that is alike for one chat or set of passages, so a router picks the same worker."""
    passage_ids = sorted(chunk.passage_id[:8] for chunk in request.prompt.chunks)
    return digest(request.encode_params.namespace, request.prompt.prefix)[:8] + "".join(passage_ids)


class SGLangEngine:
    """The `Engine` that sends jobs to SGLang. Thread-safe. Closing it stops an SGLang that it `launched`."""

    stored_kv_spec: KVSpec
    memory: str
    window: ContextWindow
    chunks = None

    def __init__(self, url: str, launched: LaunchedServer | None) -> None:
        self._url, self._launched = url.rstrip("/"), launched
        self._removed: Callable[[int | None], RemovalLog] = lambda _: RemovalLog()
        self._corrects: dict[tuple[str, tuple[int, ...]], bool] = {}
        # Workers are on a private network, where a proxy from the environment does not belong.
        key = launched.api_key if launched else os.environ.get(_KEY_VARIABLE)
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )

    @classmethod
    def connect(cls, url: str, spec: ModelSpec, launched: LaunchedServer | None = None) -> "SGLangEngine":
        """Connect, and check that every worker has the plugin and serves this model."""
        engine = cls(url, launched)
        try:
            infos = [engine._handshake(worker, spec) for worker in engine._workers()]
        except BaseException:
            engine.close()
            raise
        limits = [(spec.context_window, "context")]
        limits += [(info.sliding_limit, "sliding") for info in infos if info.sliding_limit]
        limits += [(info.context_length, "context") for info in infos if info.context_length]
        (tokens, kind), kv_dtype = min(limits), getattr(torch, infos[0].kv_dtype)
        engine.window, engine.memory = ContextWindow(tokens, f"{kind} window of {spec.name}"), infos[0].memory
        engine.stored_kv_spec = spec.kv_spec(torch.float32).stored_as(kv_dtype)
        return engine

    def generate(self, request: Request, trace: Trace) -> TokenStream:
        if request.kv_budget:
            raise RequestError("kv_budget works only on the transformers engine. Leave it out.")
        if request.scored and request.recomputes_while_decoding:
            raise RequestError(
                "A method that recomputes while decoding is scored only on the transformers engine."
            )
        job = protocol.Generate(request=replace(request, scored=()))
        with closing(self._run(job)) as frames:
            for frame in frames:
                if frame.report:
                    trace.end_phase("engine", frame.report.phases_ms)
                    frame.steps[0] = replace(frame.steps[0], prefill=frame.report.prefill)
                yield from frame.steps
        if request.scored:
            yield ScoredLogprobs(self.score(request, likeliest=None)[1])

    def score(
        self, request: Request, likeliest: int | None = protocol.AUDITED_LIKELIEST
    ) -> tuple[PrefillInfo | None, torch.Tensor]:
        *_, last = self._run(protocol.Generate(request=request, likeliest=likeliest))
        return last.scores(request)

    def swap_out(self, request: Request, folder: Path) -> bool:
        """Nothing can be swapped out, since SGLang decodes whether or not its tokens are read."""
        return False

    def inspect(self, request: Request) -> ScoredPrompt:
        raise RequestError("A method's scores can be looked at only on the transformers engine.")

    def precompute(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> int:
        return self._tell_all(protocol.Precompute(chunks=list(chunks), encode_params=encode_params))

    def encode_later(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        self._tell_all(protocol.Precompute(chunks=list(chunks), encode_params=encode_params, later=True))

    def forget(self, passage_ids: Sequence[str]) -> int:
        return self._tell_all(protocol.Forget(passage_ids=list(passage_ids)))

    def catch_up(self, removed: Callable[[int | None], RemovalLog], epochs: Collection[str]) -> None:
        """Replay removals to the workers. Prefixes of older epochs cannot be hit, and are evicted in time."""
        self._removed = removed
        with suppress(EngineError):  # A worker that misses this is told before it serves.
            for worker in self._workers() if removed(None).end else ():
                with suppress(EngineError):
                    self._replay_removals(worker)

    def can_correct(self, name: str, primer: tuple[int, ...]) -> bool:
        if (name, primer) not in self._corrects:
            reports = [
                self._call(worker, protocol.Handshake(correction=(name, primer)))
                for worker in self._workers()
            ]
            self._corrects[name, primer] = all(r.greeting and r.greeting.corrects for r in reports)
        return self._corrects[name, primer]

    def warm_up(self) -> None:
        """There is nothing to do, since each worker warms up before it answers the handshake."""

    def check(self) -> None:
        self._workers()

    def require_alive(self) -> None:
        """Raise `EngineError` if we started SGLang and it has stopped, since nothing will bring it back."""
        if self._launched:
            self._launched.require_alive()

    def close(self) -> None:
        self._http.close()
        if self._launched:
            self._launched.stop()

    def _workers(self) -> list[str]:
        """List a router's healthy workers, or the URL itself if it is a worker's."""
        try:
            reply = self._http.get(f"{self._url}/workers", timeout=10)
            self._require_key(self._url, reply)
            if reply.status_code == httpx.codes.NOT_FOUND:
                return [self._url]
            workers = [w["url"] for w in reply.raise_for_status().json()["workers"] if w["is_healthy"]]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise self._unreachable(self._url, error) from error
        if not workers:
            raise EngineError(f"The router at {self._url} has no healthy worker. Start one, or wait for it.")
        return workers

    def _handshake(self, worker: str, spec: ModelSpec) -> protocol.WorkerInfo:
        info = self._call(worker, protocol.Handshake()).greeting
        if info is None or info.protocol != protocol.PROTOCOL:
            raise EngineError(f"SGLang at {worker} has another version of QCFuse. Install this one there.")
        if info.signature != spec.signature():
            raise EngineError(
                f"SGLang at {worker} serves {info.model}, whose config is not that of {spec.name}. "
                "Name the same model on both sides."
            )
        if info.unfused:
            log.warning("SGLang at %s serves every request unfused: %s.", worker, info.unfused)
        return info

    def _log_position(self) -> protocol.LogPosition:
        log, end, *_ = self._removed(None)
        return protocol.LogPosition(log=log, end=end)

    def _replay_removals(self, worker: str) -> None:
        """Ask a worker for its position in the removal log, and have it drop the KV removed since then."""
        mark = self._log_position()
        since = self._call(worker, protocol.Forget(passage_ids=[], mark=mark, since=mark.end)).behind
        if since is not None:
            log, end, passage_ids, complete = self._removed(since)
            mark, lost = protocol.LogPosition(log=log, end=end), bool(since) and not complete
            self._call(
                worker,
                protocol.Forget(passage_ids=list(passage_ids), everything=lost, mark=mark, since=since),
            )

    def _run(self, job: protocol.Generate) -> Generator[protocol.Frame, None, None]:
        """Stream a job's frames. If the worker is behind on removals, replay them and try again."""
        job.mark = self._log_position()
        for _ in range(_MAX_TRIES):
            with closing(self._send(self._url, job, _affinity(job.request))) as frames:
                first = next(frames)
                if not first.report or first.report.behind is None:
                    yield first
                    yield from frames
                    return
            for worker in self._workers():  # A router does not say which worker replied.
                self._replay_removals(worker)
        raise EngineError("An SGLang worker has not dropped the KV of removed text. Look at its log.")

    def _tell_all(self, job: protocol.Job) -> int:
        return max(self._call(worker, job).count for worker in self._workers())

    def _call(self, worker: str, job: protocol.Job) -> protocol.JobReport:
        first, *_ = self._send(worker, job, job.op)
        assert first.report is not None
        return first.report

    def _send(self, url: str, job: protocol.Job, affinity: str) -> Generator[protocol.Frame, None, None]:
        # A worker without the plugin completes `affinity`, so ask it for one token only.
        body = {"model": "default", "prompt": affinity, "max_tokens": 1, "stream": True}
        try:
            with self._http.stream(
                "POST",
                f"{url}/v1/completions",
                json={**body, "custom_params": {protocol.KEY: job.model_dump_json()}},
                # If fusion has not started yet, the worker hashes its weights before it answers.
                timeout=httpx.Timeout(3600, connect=10) if job.op == "hello" else _TIMEOUT,
            ) as reply:
                self._require_key(url, reply)
                if reply.is_error:
                    kind = RequestError if reply.status_code == httpx.codes.BAD_REQUEST else EngineError
                    raise kind(
                        f"SGLang refused the request: {_error_message(reply.read().decode(errors='replace'))}"
                    )
                complete = False
                for line in reply.iter_lines():
                    if line.startswith("data: {"):
                        frame = self._parse(url, line.removeprefix("data: "))
                        complete = frame.last
                        yield frame
        except PydanticSerializationError as error:
            raise RequestError(f"A method's settings must be JSON values to reach SGLang: {error}") from None
        except httpx.HTTPError as error:
            raise self._unreachable(url, error) from error
        if not complete:
            raise EngineError(f"SGLang at {url} broke off its answer. Look at its log.")

    @staticmethod
    def _require_key(url: str, reply: httpx.Response) -> None:
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            raise EngineError(f"SGLang at {url} wants its API key. Put that in ${_KEY_VARIABLE}.")

    @staticmethod
    def _parse(url: str, data: str) -> protocol.Frame:
        event = json.loads(data)
        if protocol.KEY not in event:
            raise EngineError(
                f"SGLang at {url} runs without the QCFuse plugin. Install QCFuse with its `sglang` extra in "
                "that environment, add qcfuse to SGLANG_PLUGINS if that is set, and restart SGLang."
            )
        frame = protocol.Frame.model_validate(event[protocol.KEY])
        if frame.report and frame.report.error:
            raise (RequestError if frame.report.refused else EngineError)(frame.report.error)
        return frame

    def _unreachable(self, url: str, error: Exception) -> EngineError:
        self.require_alive()
        return EngineError(
            f"SGLang does not answer at {url} ({error}). Check the URL, and that it is running."
        )
