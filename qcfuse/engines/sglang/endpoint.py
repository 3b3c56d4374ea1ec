"""In SGLang's HTTP server: check a job, run it as one of SGLang's own requests, and stream the result."""

import asyncio
import base64
import re
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from contextlib import aclosing
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import numpy as np
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError

from qcfuse.engines.backlog import Backlog
from qcfuse.engines.base import TOO_COMPLEX, Prefill, Step, possible
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.following import Following
from qcfuse.engines.sglang.internals import (
    DumperControlReqInput,
    GenerateReqInput,
    get_serving,
    resolving_view,
)
from qcfuse.engines.sglang.observer import Watched
from qcfuse.engines.sglang.support import GRAMMAR_MARK, disk_deadline_s, why_unfused
from qcfuse.engines.sglang.unfused import control_unfused
from qcfuse.errors import EngineError
from qcfuse.fusion.anchors import STORED_RULES
from qcfuse.monitoring.metrics import Metrics
from qcfuse.prompt.tokens import Chunk
from qcfuse.request import Recipe, Request, Sampling

T = TypeVar("T")

_NOT_LOADED = "The QCFuse plugin did not load in SGLang's scheduler. Look at SGLang's log."
_WRITE_DEADLINE_FACTOR = 10
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5


def _sampling_params(sampling: Sampling) -> dict[str, Any]:
    return {
        "ebnf": sampling.grammar and f"{GRAMMAR_MARK}{sorted(sampling.end_tokens)}\n{sampling.grammar}",
        "max_new_tokens": sampling.max_tokens,
        "stop_token_ids": sorted(sampling.end_tokens),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "sampling_seed": sampling.seed,
    }


def _scored(meta: dict[str, Any], vocabulary: int) -> str:
    """SGLang lists each place's tokens by rank, and has nothing for the first place that was asked for."""
    places = [*meta["input_top_logprobs"][1:], *meta["output_top_logprobs"]]
    logprobs = np.full((len(places), vocabulary), -np.inf, np.float32)
    for row, ranked in zip(logprobs, places, strict=True):
        values, tokens, _ = zip(*ranked, strict=True)
        row[list(tokens)] = values
    return base64.b64encode(logprobs.tobytes()).decode()


def _event(frame: wire.Frame) -> str:
    return f'data: {{"{wire.KEY}": {frame.model_dump_json()}}}\n\n'


def _checked(report: wire.Report) -> wire.Report:
    if report.error:
        raise EngineError(report.error)
    return report


def _only(report: wire.Report) -> Response:
    return Response(_event(wire.Frame(report=report, last=True)), media_type="text/event-stream")


class Endpoint:
    """The queue of missed chunks is here, and not with the client, so that it works behind a router."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._loop = manager, asyncio.get_running_loop()
        self.backlog, self.metrics = Backlog(self._encode_from_thread, self.is_busy), Metrics()
        self._following, self._unfused = Following(), why_unfused(manager.server_args)
        self._arguments = resolving_view(manager.server_args)
        # Under data parallelism, each replica has its own memory, and all share the store's folder.
        self._encoders = cycle(range(self._arguments.dp_size) if self._arguments.dp_size > 1 else [None])

    def is_busy(self) -> bool:
        return bool(self._manager.rid_to_state)

    def queue_misses(self, request: Request, report: wire.Report) -> None:
        if report.prefill and report.prefill.found:
            missed = [request.prompt.spans[index].chunk for index in report.missing]
            self.backlog.add(
                missed, request.recipe, request.prompt.beyond(report.prefill.cached_prefix).spans
            )

    async def respond(self, text: Any, raw_request: Any) -> Response:
        try:
            job = wire.JOB.validate_json(text)
            self._check(job)
            if isinstance(job, wire.Precompute) and job.later:
                self.backlog.add([] if self._unfused else job.chunks, job.recipe)
                return _only(wire.Report())
            if isinstance(job, wire.Generate | wire.Forget) and job.mark:
                position = self._following.position(job.mark)
                if position < (job.since if isinstance(job, wire.Forget) else job.mark.end):
                    return _only(wire.Report(behind=position))
                if isinstance(job, wire.Forget) and position >= job.mark.end:
                    return _only(wire.Report())
            if isinstance(job, wire.Forget):
                await asyncio.to_thread(self.backlog.cancel, job.owners)
            if not isinstance(job, wire.Generate):
                report = await self.settle(job)
                if report.greeting:
                    report.greeting.context_length = self._window()
                if isinstance(job, wire.Forget) and job.mark and not report.error:
                    await asyncio.to_thread(self._following.reach, job.mark)
                return _only(report)
            frames = self.run(job, raw_request)
            first = await anext(frames)
        except EngineError as error:  # Not an HTTP error, which a router would hold against the worker.
            return _only(wire.Report(error=str(error)))
        except ValueError as error:
            message = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            return JSONResponse(
                {"error": {"message": message.removeprefix("Value error, ")}}, status_code=400
            )

        async def events() -> AsyncIterator[str]:
            async with aclosing(frames):
                yield _event(first)
                async for frame in frames:
                    yield _event(frame)

        return StreamingResponse(events(), media_type="text/event-stream")

    def _window(self) -> int:
        """The most tokens of a prompt and its answer. SGLang's KV pool may hold fewer than its context."""
        manager = self._manager
        return min(manager.max_req_len - manager.num_reserved_tokens, manager.max_req_input_len + 1)

    def _check(self, job: wire.Job) -> None:
        """Refuse here whatever would raise in the scheduler."""
        if isinstance(job, wire.Control):
            return
        config = self._manager.model_config
        if isinstance(job, wire.Precompute):
            chunks, recipe, runs = job.chunks, job.recipe, []
        else:
            prompt, recipe, sampling = job.request.prompt, job.request.recipe, job.request.sampling
            chunks = prompt.chunks
            runs = [prompt.tokens, prompt.question, job.request.scored, tuple(sampling.end_tokens)]
            if job.request.selector and not (chunks or prompt.found):
                raise ValueError("The prompt has no passages to fuse.")
            if not 0 <= sampling.top_logprobs <= config.vocab_size or sampling.max_tokens < 1:
                raise ValueError("top_logprobs or max_tokens is out of range.")
            seeded = sampling.seed is not None and sampling.temperature > 0
            if seeded and not self._arguments.enable_deterministic_inference:
                raise ValueError("SGLang honours `seed` only with --enable-deterministic-inference.")
        runs += [recipe.primer, *(chunk.company + chunk.tokens for chunk in chunks)]
        if any(run and not 0 <= min(run) <= max(run) < config.vocab_size for run in runs):
            raise ValueError("A token id is outside the model's vocabulary.")
        if recipe.anchor_rule not in STORED_RULES or not 0 <= recipe.anchor_share <= 1:
            raise ValueError("The anchor rule or share is wrong.")
        # Encoding is our own pass, which --context-length does not limit.
        window = max(config.context_len, getattr(config.hf_text_config, "max_position_embeddings", 0))
        for chunk in chunks:
            if not re.fullmatch("[0-9a-f]{32}", chunk.owner) or not chunk.tokens:
                raise ValueError("A passage has no tokens, or a malformed owner.")
            if len(recipe.primer) + len(recipe.company_of(chunk)) + len(chunk.tokens) > window:
                raise ValueError(f"A passage of {len(chunk.tokens)} tokens is too long for the model.")

    def _request(self, job: wire.Work) -> Any:
        custom = {"custom_params": wire.as_parameters(job)}
        if isinstance(job, wire.Generate):
            fuses = job.request.selector and not self._unfused
            asked, sampling = job.request, job.request.sampling
            if asked.scored:
                vocabulary = self._manager.model_config.vocab_size
                sampling = Sampling(max_tokens=1, top_logprobs=min(job.likeliest or vocabulary, vocabulary))
            request = GenerateReqInput(
                input_ids=[*asked.prompt.tokens, *asked.scored[:-1]],
                sampling_params={**_sampling_params(sampling), **(custom if fuses else {})},
                return_logprob=sampling.top_logprobs > 0,
                logprob_start_len=len(asked.prompt.tokens) - 1 if asked.scored else None,
                top_logprobs_num=sampling.top_logprobs,
                cache_salt=asked.prefix_namespace,
            )
            if fuses and not asked.scored:
                request.qcfuse_watched = Watched(asked, self.metrics, partial(self.queue_misses, asked))
        else:  # So that it takes its turn with the forward passes, and SGLang fetches its LoRA adapter.
            request = GenerateReqInput(
                input_ids=[0], sampling_params={"max_new_tokens": 1, **custom}, cache_salt=wire.KEY
            )
        request.lora_path = (job.request if isinstance(job, wire.Generate) else job).recipe.adapter or None
        request.rid, request.stream, request.qcfuse = uuid.uuid4().hex, True, True
        return request

    async def run(
        self, job: wire.Work, raw_request: Any = None, **fields: Any
    ) -> AsyncGenerator[wire.Frame, None]:
        """`fields` are set on SGLang's request."""
        request, sent = self._request(job), 0
        vars(request).update(fields)
        try:
            async for output in self._manager.generate_request(request, raw_request):
                meta = output["meta_info"]
                finish = meta.get("finish_reason") or {}
                if finish.get("type") == "abort" and "Grammar accept_token" in str(finish.get("message")):
                    yield wire.Frame(report=wire.Report(error=TOO_COMPLEX, refused=True), last=True)
                    return
                if finish.get("type") == "abort":
                    raise EngineError(f"SGLang aborted the request: {finish.get('message')}")
                steps = self._steps(output, 0 if get_serving().incremental_streaming_output else sent)
                if isinstance(job, wire.Generate) and job.request.scored:
                    if finish:
                        scored = _scored(meta, self._manager.model_config.vocab_size)
                        yield wire.Frame(report=self._report(job, meta), scored=scored, last=True)
                elif steps or finish:
                    report = None if sent else self._report(job, meta)
                    yield wire.Frame(report=report, steps=steps, last=bool(finish))
                    sent += len(steps)
        finally:
            self._manager.abort_request(request.rid)  # Does nothing to a finished request.

    async def _encode(self, job: wire.Precompute) -> list[wire.Report]:
        """On any one replica."""
        first, *_ = [frame async for frame in self.run(job, routed_dp_rank=next(self._encoders))]
        assert first.report is not None
        return [first.report]

    async def _tell(self, job: wire.Control) -> list[wire.Report]:
        """Every replica. The call is shielded, since a reply that nobody took would pass for the next's."""
        message = DumperControlReqInput(method=wire.KEY, body={wire.KEY: job.model_dump_json()})
        replies = await asyncio.shield(self._manager.dumper_control(message))
        if not all(reply.success for reply in replies):
            raise EngineError(_NOT_LOADED)
        return [wire.Report.model_validate_json(reply.response[0][wire.KEY]) for reply in replies]

    async def settle(self, job: wire.Precompute | wire.Control) -> wire.Report:
        """The job's report, once its work on the disk is done. The scheduler does not wait for that."""
        if self._unfused:
            return await asyncio.to_thread(control_unfused, job, self._arguments, self._unfused)
        latest = await (self._encode(job) if isinstance(job, wire.Precompute) else self._tell(job))
        reports, pause_s, allowed_s = list(latest), _FIRST_PAUSE_S, _WRITE_DEADLINE_FACTOR * disk_deadline_s()
        deadline = self._loop.time() + allowed_s
        while any(report.pending for report in latest) and not isinstance(job, wire.Hello):
            if self._loop.time() > deadline:
                raise EngineError(
                    f"SGLang's KV store failed: the disk missed its deadline of {allowed_s:g} s"
                )
            await asyncio.sleep(pause_s := min(2 * pause_s, _LONGEST_PAUSE_S))
            reports += (latest := await self._tell(wire.Poll(ticket=job.ticket)))
        report = next((own for own in reports if own.error), reports[-1])
        return report.model_copy(update={"count": sum(own.count for own in reports)})

    @staticmethod
    def _steps(output: dict[str, Any], first: int) -> list[Step]:
        meta, tokens = output["meta_info"], output["output_ids"]
        stopped = (meta.get("finish_reason") or {}).get("type") == "stop"
        steps = []
        for index in range(first, len(tokens)):
            logprob, likeliest = None, {}
            if meta.get("output_top_logprobs"):
                logprob = meta["output_token_logprobs"][index][0]
                likeliest = possible((token, value) for value, token, _ in meta["output_top_logprobs"][index])
            steps.append(Step(tokens[index], stopped and index == len(tokens) - 1, logprob, likeliest))
        return steps

    def _report(self, job: wire.Job, meta: dict[str, Any]) -> wire.Report:
        if isinstance(job, wire.Generate) and (self._unfused or not job.request.selector):
            cached = meta["cached_tokens"]
            recomputed = [position for position in job.request.prompt.context if position >= cached]
            reason = self._unfused if job.request.selector else None
            return wire.Report(
                prefill=Prefill(recomputed=recomputed, cached_prefix=cached, fallback_reason=reason)
            )
        if not meta.get(wire.KEY):
            raise EngineError(_NOT_LOADED)
        return wire.Report.model_validate_json(meta[wire.KEY][0])

    def forget_from_thread(self, owners: Sequence[str]) -> int:
        self.backlog.cancel(owners)
        return _checked(self._from_thread(self.settle(wire.Forget(owners=list(owners))))).count

    def _encode_from_thread(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        """It does not wait for the write, so that the backlog is charged only for the model's time."""
        _checked(*self._from_thread(self._encode(wire.Precompute(chunks=list(chunks), recipe=recipe))))

    def _from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout=600)


def endpoint_of(manager: Any) -> Endpoint:
    if not hasattr(manager, wire.KEY):
        manager.qcfuse = Endpoint(manager)
    return manager.qcfuse
