"""The job endpoint in SGLang's HTTP server: it checks a job, submits it, and streams the reply."""

import asyncio
import base64
import re
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import numpy as np
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError

from qcfuse.engines.background_encoder import BackgroundEncoder
from qcfuse.engines.base import TOO_COMPLEX
from qcfuse.engines.sglang import protocol
from qcfuse.engines.sglang.internals import (
    DumperControlReqInput,
    GenerateReqInput,
    get_serving,
    resolving_view,
)
from qcfuse.engines.sglang.observer import ObservedRequest
from qcfuse.engines.sglang.protocol import LogPosition
from qcfuse.engines.sglang.support import GRAMMAR_PREFIX, disk_deadline_s, open_store, why_unfused
from qcfuse.errors import EngineError, StoreError
from qcfuse.fusion.probe import STORED_ANCHOR_RULES
from qcfuse.models.spec import ModelSpec
from qcfuse.monitoring.metrics import Metrics
from qcfuse.outputs import PrefillInfo, TokenOutput, allowed_logprobs
from qcfuse.prompt.tokens import Chunk
from qcfuse.request import EncodeParams, Request, SamplingParams
from qcfuse.store.kv_files import EntryFiles, passage_id_of_entry

T = TypeVar("T")

_NOT_LOADED = "The QCFuse plugin did not load in SGLang's scheduler. Look at SGLang's log."
_WRITE_DEADLINE_FACTOR = 10
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5


class RemovalLogPositions:
    """How far this worker has applied each caller's removal log. Losing a position only causes a replay."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}

    def position(self, mark: LogPosition) -> int:
        if mark.log not in self._positions:
            self._positions[mark.log] = 0
            with suppress(OSError, ValueError, StoreError):
                self._positions[mark.log] = int((open_store().path / f"followed-{mark.log}").read_text())
        return self._positions[mark.log]

    def advance_to(self, mark: LogPosition) -> None:
        self._positions[mark.log] = end = max(mark.end, self.position(mark))
        with suppress(StoreError):
            (folder := open_store()).write(folder.path / f"followed-{mark.log}", str(end))


def control_unfused(job: protocol.Job, arguments: Any, reason: str) -> protocol.JobReport:
    """Answer a job other than `Generate` when fusion is off. KV from earlier runs is still removed."""
    if isinstance(job, protocol.Handshake):
        spec = ModelSpec.find(arguments.model_path, arguments.revision, arguments.download_dir)
        info = protocol.WorkerInfo(
            protocol=protocol.PROTOCOL,
            model=spec.name,
            signature=spec.signature(),
            kv_dtype="bfloat16",
            memory="No KV is kept.",
            unfused=reason,
        )
        return protocol.JobReport(greeting=info)
    if isinstance(job, protocol.Forget) and (folder := open_store().kv).exists():
        files = EntryFiles(folder).recover()
        passage_ids = list(map(passage_id_of_entry, files.names())) if job.everything else job.passage_ids
        return protocol.JobReport(count=len(files.forget(passage_ids)))
    return protocol.JobReport()


def _sampling_params(sampling: SamplingParams) -> dict[str, Any]:
    return {
        "ebnf": sampling.grammar and f"{GRAMMAR_PREFIX}{sorted(sampling.end_tokens)}\n{sampling.grammar}",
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


def _encode_logprobs(meta: dict[str, Any], vocabulary: int) -> str:
    """Pack SGLang's top log-probabilities as `Frame.scored`. Its first input position has none."""
    positions = [*meta["input_top_logprobs"][1:], *meta["output_top_logprobs"]]
    logprobs = np.full((len(positions), vocabulary), -np.inf, np.float32)
    for row, ranked in zip(logprobs, positions, strict=True):
        values, tokens, _ = zip(*ranked, strict=True)
        row[list(tokens)] = values
    return base64.b64encode(logprobs.tobytes()).decode()


def _event(frame: protocol.Frame) -> str:
    return f'data: {{"{protocol.KEY}": {frame.model_dump_json()}}}\n\n'


def _raise_on_error(report: protocol.JobReport) -> protocol.JobReport:
    if report.error:
        raise EngineError(report.error)
    return report


def _single_frame(report: protocol.JobReport) -> Response:
    return Response(_event(protocol.Frame(report=report, last=True)), media_type="text/event-stream")


class Endpoint:
    """Serves jobs. The background encoder is here, not in the client, so that it works behind a router."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._loop = manager, asyncio.get_running_loop()
        self.background_encoder = BackgroundEncoder(self._encode_from_thread, self.is_busy)
        self.metrics = Metrics()
        self._log_positions, self._unfused = RemovalLogPositions(), why_unfused(manager.server_args)
        self._arguments = resolving_view(manager.server_args)
        # Under data parallelism, each replica has its own memory, and all share the store's folder.
        self._dp_ranks = cycle(range(self._arguments.dp_size) if self._arguments.dp_size > 1 else [None])

    def is_busy(self) -> bool:
        return bool(self._manager.rid_to_state)

    def queue_misses(self, request: Request, report: protocol.JobReport) -> None:
        if report.prefill and report.prefill.found:
            missed = [request.prompt.spans[index].chunk for index in report.missing]
            self.background_encoder.add(
                missed, request.encode_params, request.prompt.after_prefix(report.prefill.cached_prefix).spans
            )

    async def respond(self, text: Any, raw_request: Any) -> Response:
        """Run the job in the JSON `text`, unless this worker is behind on the caller's removal log."""
        try:
            job = protocol.JOB.validate_json(text)
            self._check(job)
            if isinstance(job, protocol.Precompute) and job.later:
                self.background_encoder.add([] if self._unfused else job.chunks, job.encode_params)
                return _single_frame(protocol.JobReport())
            if isinstance(job, protocol.Generate | protocol.Forget) and job.mark:
                position = self._log_positions.position(job.mark)
                if position < (job.since if isinstance(job, protocol.Forget) else job.mark.end):
                    return _single_frame(protocol.JobReport(behind=position))
                if isinstance(job, protocol.Forget) and position >= job.mark.end:
                    return _single_frame(protocol.JobReport())
            if isinstance(job, protocol.Forget):
                await asyncio.to_thread(self.background_encoder.cancel, job.passage_ids)
            if not isinstance(job, protocol.Generate):
                report = await self.settle(job)
                if report.greeting:
                    report.greeting.context_length = self._max_tokens()
                if isinstance(job, protocol.Forget) and job.mark and not report.error:
                    await asyncio.to_thread(self._log_positions.advance_to, job.mark)
                return _single_frame(report)
            frames = self.run(job, raw_request)
            first = await anext(frames)
        except EngineError as error:  # Not an HTTP error, which a router would hold against the worker.
            return _single_frame(protocol.JobReport(error=str(error)))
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

    def _max_tokens(self) -> int:
        """The limit on a prompt plus its answer. SGLang's KV pool may hold less than its context length."""
        manager = self._manager
        return min(manager.max_req_len - manager.num_reserved_tokens, manager.max_req_input_len + 1)

    def _check(self, job: protocol.Job) -> None:
        """Raise `ValueError` for any job that would otherwise fail inside the scheduler."""
        if isinstance(job, protocol.ControlJob):
            return
        config = self._manager.model_config
        if isinstance(job, protocol.Precompute):
            chunks, encode_params, id_lists = job.chunks, job.encode_params, []
        else:
            prompt, sampling = job.request.prompt, job.request.sampling
            chunks, encode_params = prompt.chunks, job.request.encode_params
            id_lists = [prompt.tokens, prompt.question, job.request.scored, tuple(sampling.end_tokens)]
            if job.request.selector and not (chunks or prompt.find_mode):
                raise ValueError("The prompt has no passages to fuse.")
            if not 0 <= sampling.top_logprobs <= config.vocab_size or sampling.max_tokens < 1:
                raise ValueError("top_logprobs or max_tokens is out of range.")
            seeded = sampling.seed is not None and sampling.temperature > 0
            if seeded and not self._arguments.enable_deterministic_inference:
                raise ValueError("SGLang honours `seed` only with --enable-deterministic-inference.")
        id_lists += [encode_params.primer, *(chunk.template_primer + chunk.tokens for chunk in chunks)]
        if any(ids and not 0 <= min(ids) <= max(ids) < config.vocab_size for ids in id_lists):
            raise ValueError("A token id is outside the model's vocabulary.")
        if encode_params.anchor_rule not in STORED_ANCHOR_RULES or not 0 <= encode_params.anchor_share <= 1:
            raise ValueError("The anchor rule or share is wrong.")
        # Encoding is our own pass, which --context-length does not limit.
        window = max(config.context_len, getattr(config.hf_text_config, "max_position_embeddings", 0))
        for chunk in chunks:
            if not re.fullmatch("[0-9a-f]{32}", chunk.passage_id) or not chunk.tokens:
                raise ValueError("A passage has no tokens, or a malformed id.")
            if (
                len(encode_params.primer) + len(encode_params.chunk_primer(chunk)) + len(chunk.tokens)
                > window
            ):
                raise ValueError(f"A passage of {len(chunk.tokens)} tokens is too long for the model.")

    def _request(self, job: protocol.QueuedJob) -> Any:
        """Build the SGLang request that carries a job to the scheduler."""
        custom = {"custom_params": protocol.as_custom_params(job)}
        if isinstance(job, protocol.Generate):
            fuses = job.request.selector and not self._unfused
            asked, sampling = job.request, job.request.sampling
            if asked.scored:
                vocabulary = self._manager.model_config.vocab_size
                sampling = SamplingParams(
                    max_tokens=1, top_logprobs=min(job.likeliest or vocabulary, vocabulary)
                )
            request = GenerateReqInput(
                input_ids=[*asked.prompt.tokens, *asked.scored[:-1]],
                sampling_params={**_sampling_params(sampling), **(custom if fuses else {})},
                return_logprob=sampling.top_logprobs > 0,
                logprob_start_len=len(asked.prompt.tokens) - 1 if asked.scored else None,
                top_logprobs_num=sampling.top_logprobs,
                cache_salt=asked.prefix_namespace,
            )
            if fuses and not asked.scored:
                request.qcfuse_watched = ObservedRequest(
                    asked, self.metrics, partial(self.queue_misses, asked)
                )
        else:  # A dummy request queues the encoding like any pass, and has SGLang fetch its LoRA adapter.
            request = GenerateReqInput(
                input_ids=[0], sampling_params={"max_new_tokens": 1, **custom}, cache_salt=protocol.KEY
            )
        request.lora_path = (
            job.request if isinstance(job, protocol.Generate) else job
        ).encode_params.adapter or None
        request.rid, request.stream, request.qcfuse = uuid.uuid4().hex, True, True
        return request

    async def run(
        self, job: protocol.QueuedJob, raw_request: Any = None, **fields: Any
    ) -> AsyncGenerator[protocol.Frame, None]:
        """Run a job as an SGLang request, on which `fields` are set, and yield the reply's frames."""
        request, sent = self._request(job), 0
        vars(request).update(fields)
        try:
            async for output in self._manager.generate_request(request, raw_request):
                meta = output["meta_info"]
                finish = meta.get("finish_reason") or {}
                if finish.get("type") == "abort" and "Grammar accept_token" in str(finish.get("message")):
                    yield protocol.Frame(
                        report=protocol.JobReport(error=TOO_COMPLEX, refused=True), last=True
                    )
                    return
                if finish.get("type") == "abort":
                    raise EngineError(f"SGLang aborted the request: {finish.get('message')}")
                steps = self._steps(output, 0 if get_serving().incremental_streaming_output else sent)
                if isinstance(job, protocol.Generate) and job.request.scored:
                    if finish:
                        scored = _encode_logprobs(meta, self._manager.model_config.vocab_size)
                        yield protocol.Frame(report=self._report(job, meta), scored=scored, last=True)
                elif steps or finish:
                    report = None if sent else self._report(job, meta)
                    yield protocol.Frame(report=report, steps=steps, last=bool(finish))
                    sent += len(steps)
        finally:
            self._manager.abort_request(request.rid)  # Does nothing to a finished request.

    async def _encode(self, job: protocol.Precompute) -> list[protocol.JobReport]:
        """Run an encoding job on the next data-parallel replica."""
        first, *_ = [frame async for frame in self.run(job, routed_dp_rank=next(self._dp_ranks))]
        assert first.report is not None
        return [first.report]

    async def _broadcast(self, job: protocol.ControlJob) -> list[protocol.JobReport]:
        """Send a job to every replica. It is shielded, or the next call would take an unread reply."""
        message = DumperControlReqInput(method=protocol.KEY, body={protocol.KEY: job.model_dump_json()})
        replies = await asyncio.shield(self._manager.dumper_control(message))
        if not all(reply.success for reply in replies):
            raise EngineError(_NOT_LOADED)
        return [protocol.JobReport.model_validate_json(reply.response[0][protocol.KEY]) for reply in replies]

    async def settle(self, job: protocol.Precompute | protocol.ControlJob) -> protocol.JobReport:
        """Run a job, and poll until its disk work is done, since the scheduler does not wait for that."""
        if self._unfused:
            return await asyncio.to_thread(control_unfused, job, self._arguments, self._unfused)
        latest = await (self._encode(job) if isinstance(job, protocol.Precompute) else self._broadcast(job))
        reports, pause_s, allowed_s = list(latest), _FIRST_PAUSE_S, _WRITE_DEADLINE_FACTOR * disk_deadline_s()
        deadline = self._loop.time() + allowed_s
        while any(report.pending for report in latest) and not isinstance(job, protocol.Handshake):
            if self._loop.time() > deadline:
                raise EngineError(
                    f"SGLang's KV store failed: the disk missed its deadline of {allowed_s:g} s"
                )
            await asyncio.sleep(pause_s := min(2 * pause_s, _LONGEST_PAUSE_S))
            reports += (latest := await self._broadcast(protocol.Poll(ticket=job.ticket)))
        report = next((r for r in reports if r.error), reports[-1])
        return report.model_copy(update={"count": sum(r.count for r in reports)})

    @staticmethod
    def _steps(output: dict[str, Any], first: int) -> list[TokenOutput]:
        meta, tokens = output["meta_info"], output["output_ids"]
        stopped = (meta.get("finish_reason") or {}).get("type") == "stop"
        steps = []
        for index in range(first, len(tokens)):
            logprob, likeliest = None, {}
            if meta.get("output_top_logprobs"):
                logprob = meta["output_token_logprobs"][index][0]
                likeliest = allowed_logprobs(
                    (token, value) for value, token, _ in meta["output_top_logprobs"][index]
                )
            steps.append(TokenOutput(tokens[index], stopped and index == len(tokens) - 1, logprob, likeliest))
        return steps

    def _report(self, job: protocol.Job, meta: dict[str, Any]) -> protocol.JobReport:
        if isinstance(job, protocol.Generate) and (self._unfused or not job.request.selector):
            cached = meta["cached_tokens"]
            recomputed = [position for position in job.request.prompt.context if position >= cached]
            reason = self._unfused if job.request.selector else None
            return protocol.JobReport(
                prefill=PrefillInfo(recomputed=recomputed, cached_prefix=cached, fallback_reason=reason)
            )
        if not meta.get(protocol.KEY):
            raise EngineError(_NOT_LOADED)
        return protocol.JobReport.model_validate_json(meta[protocol.KEY][0])

    def forget_from_thread(self, passage_ids: Sequence[str]) -> int:
        self.background_encoder.cancel(passage_ids)
        return _raise_on_error(
            self._from_thread(self.settle(protocol.Forget(passage_ids=list(passage_ids))))
        ).count

    def _encode_from_thread(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        """Encode without waiting for the write, so that the background encoder waits only for the model."""
        _raise_on_error(
            *self._from_thread(
                self._encode(protocol.Precompute(chunks=list(chunks), encode_params=encode_params))
            )
        )

    def _from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout=600)


def endpoint_of(manager: Any) -> Endpoint:
    if not hasattr(manager, protocol.KEY):
        manager.qcfuse = Endpoint(manager)
    return manager.qcfuse
