"""An engine's steps as text, and then as an `Answer`."""

from dataclasses import replace
from time import perf_counter

from torch import Tensor

from qcfuse.engines.base import Request, Step, Steps
from qcfuse.prompt.detokenizer import Detokenizer, Piece
from qcfuse.trace import Trace
from qcfuse.types import Answer, Source, Stats


class Generation:
    """One answer in the making: how the service, the demo and the evaluation follow a request."""

    answer: Answer | None = None

    def __init__(
        self,
        request: Request,
        steps: Steps,
        sources: list[Source],
        detokenizer: Detokenizer,
        trace: Trace,
    ) -> None:
        self.request, self._steps, self._sources, self._detokenizer = request, steps, sources, detokenizer
        # Prefill now, so that errors come from the call and a slow reader does not lengthen the TTFT.
        first = next(steps)
        trace.lap("first_token")
        assert first.prefill is not None
        self.prefill, self.trace, self._phases_ms = first.prefill, trace, dict(trace.phases_ms)
        self._first: Step | None = first
        self._first_at = self._last_at = perf_counter()
        self.taken: list[Step] = []
        self._closed = False
        self.scored: Tensor | None = None
        """What the engine returned at its end."""

    def close(self) -> None:
        """Stop generating."""
        self._closed = True
        self._steps.close()

    def advance(self) -> tuple[Piece, Step | None] | None:
        """One token and its text; at the end, any text held back; and after that None."""
        if self._closed:
            return None
        step, self._first = self._first, None
        try:
            if step is None and not self._detokenizer.stopped:
                step = next(self._steps)
                self._last_at = perf_counter()
        except StopIteration as end:
            self.scored = end.value
        except BaseException:
            self.close()
            raise
        if step is None:
            self.close()
            piece = self._detokenizer.flush()
            self.answer = self._answer()
            return piece, None
        self.taken.append(step)
        return Piece() if step.ends else self._detokenizer.push(step.token), step

    def finish(self) -> Answer:
        while self.advance():
            pass
        assert self.answer is not None
        return self.answer

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that did not run through the model."""
        return self.prefill.cached_prefix + self.prefill.loaded(self.request.prompt)

    def stats(self) -> Stats:
        """As they stand, if the answer is not finished."""
        decode_s = self._last_at - self._first_at
        rate = (len(self.taken) - 1) / decode_s if decode_s else 0.0
        stats = self.prefill.stats(self.request, self._phases_ms, rate)
        if self.request.prompt.spans:
            return stats
        unfused = (
            "the template shows no passage as it is" if self._sources else "there are no passages to fuse"
        )
        return replace(stats, fallback_reason=unfused)

    def _answer(self) -> Answer:
        request, steps, prefill, prompt = self.request, self.taken, self.prefill, self.request.prompt
        return Answer(
            text=self._detokenizer.text,
            reasoning=self._detokenizer.reasoning,
            finish_reason="stop" if steps[-1].ends or self._detokenizer.stopped else "length",
            token_ids=[step.token for step in steps],
            prompt_token_ids=list(prompt.tokens),
            top_logprobs=[step.top_logprobs for step in steps] if request.sampling.top_logprobs else [],
            sources=self._sources,
            recomputed_positions=list(prefill.recomputed),
            stats=self.stats(),
        )


class Stream:
    """An answer's text, piece by piece. `answer` is None until the last piece has been taken."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    @property
    def answer(self) -> Answer | None:
        return self._generation.answer

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while event := self._generation.advance():
            if event[0].text:
                return event[0].text
        raise StopIteration

    def close(self) -> None:
        """Stop generating."""
        self._generation.close()
