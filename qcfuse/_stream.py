"""An engine's steps as text, and then as an `Answer`."""

from collections.abc import Generator, Iterator
from itertools import chain
from time import perf_counter

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from qcfuse._clock import Stopwatch
from qcfuse.engines.base import Request, Step
from qcfuse.types import Answer, Source, Stats


class Stream:
    """An answer's text, piece by piece. `answer` is None until the last piece has been taken."""

    answer: Answer | None = None

    def __init__(
        self,
        request: Request,
        steps: Generator[Step, None, None],
        sources: list[Source],
        tokenizer: Tokenizer,
        clock: Stopwatch,
    ) -> None:
        self._request, self._steps, self._sources, self._tokenizer = request, steps, sources, tokenizer
        # Prefill now, so that errors come from the call and a slow reader does not lengthen the TTFT.
        self._taken = [next(steps)]
        clock.lap("first_token")
        self._phases_ms = dict(clock.phases_ms)
        self._decode_s = 0.0
        self._pieces = self._read()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop generating."""
        self._pieces.close()
        self._steps.close()

    def _later_steps(self) -> Iterator[Step]:
        started = perf_counter()
        for step in self._steps:
            self._decode_s += perf_counter() - started
            self._taken.append(step)
            yield step
            started = perf_counter()

    def _read(self) -> Generator[str, None, None]:
        decoder = DecodeStream(skip_special_tokens=True)
        text, shown = "", []
        for step in chain(self._taken[:1], self._later_steps()):
            if step.token not in self._request.sampling.end_tokens:
                shown.append(step.token)
                if piece := decoder.step(self._tokenizer, step.token):
                    text += piece
                    yield piece
        # The decoder holds back a character whose bytes never all came.
        if rest := self._tokenizer.decode(shown)[len(text) :]:
            text += rest
            yield rest
        self.answer = self._finish(text)

    def _finish(self, text: str) -> Answer:
        request, steps, prefill = self._request, self._taken, self._taken[0].prefill
        assert prefill is not None
        prompt = request.prompt
        stats = Stats(
            prompt_tokens=len(prompt.tokens),
            context_tokens=len(prompt.context),
            recomputed_tokens=len(prefill.recomputed),
            reused_tokens=len(prompt.context) - len(prefill.recomputed),
            cached_prefix_tokens=prefill.cached_prefix,
            chunk_hits=prefill.hits,
            chunk_misses=prefill.misses,
            method_used=request.selector.name if request.selector and prefill.fused else "full",
            fallback_reason=prefill.fallback_reason if prompt.chunks else "there are no passages to fuse",
            ttft_ms=sum(self._phases_ms.values()),
            decode_tokens_per_s=(len(steps) - 1) / self._decode_s if len(steps) > 1 else 0.0,
            phases_ms=self._phases_ms,
        )
        return Answer(
            text=text,
            finish_reason="stop" if steps[-1].token in request.sampling.end_tokens else "length",
            token_ids=[step.token for step in steps],
            prompt_token_ids=list(prompt.tokens),
            top_logprobs=[step.top_logprobs for step in steps] if request.sampling.top_logprobs else [],
            sources=self._sources,
            recomputed_positions=list(prefill.recomputed),
            stats=stats,
        )
