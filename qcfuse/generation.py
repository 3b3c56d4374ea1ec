"""Turning an engine's token stream into text, and finally into an `Answer`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

from torch import Tensor

from qcfuse.outputs import PrefillInfo, TokenOutput, TokenStream
from qcfuse.prompt.detokenizer import Detokenizer, Piece
from qcfuse.request import Request
from qcfuse.types import Answer, Source, Stats

log = logging.getLogger(__name__)

_LOOP_TOKENS, _LOOP_REPEATS = 256, 4


def ends_in_a_loop(tokens: Sequence[int]) -> bool:
    """Whether the tokens end in one sequence repeated at least four times, over at least 256 tokens."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        length = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        may_repeat = length <= len(tokens) and tokens[-1] == tokens[-1 - period]
        if may_repeat and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


@dataclass(eq=False)
class Generation:
    """An answer in progress. Call `advance` for each token, or `finish` for the whole `Answer`."""

    request: Request
    sources: list[Source]
    prefill: PrefillInfo
    _phases_ms: dict[str, float]
    _first: TokenOutput | None  # The first token, until `advance` has returned it.
    _steps: TokenStream
    _detokenizer: Detokenizer
    _max_tokens: int | None  # The limit that the caller gave, if any.
    _first_token_time: float = field(default_factory=perf_counter)
    _decode_s: float = 0.0
    _closed: bool = False
    generated: list[TokenOutput] = field(default_factory=list)  # The tokens generated so far.
    scored: Tensor | None = None
    """[scored, vocabulary]: log-probabilities at the request's `scored` tokens, set when the answer ends."""
    answer: Answer | None = None
    stop_on_loop: bool = False
    """Whether to end an answer that only repeats itself. A small model may do so until its window fills."""

    def close(self) -> None:
        """Stop generating."""
        self._closed = True
        self._steps.close()

    def advance(self) -> tuple[Piece, TokenOutput | None] | None:
        """Return the next token with its text. After the last, return any held-back text, and then None."""
        if self._closed:
            return None
        try:
            step, self._first = self._first or self._next_step(), None
            if step:
                self.generated.append(step)
                return Piece() if step.ends else self._detokenizer.push(step.token), step
        except BaseException:
            self.close()
            raise
        self.close()
        piece = self._detokenizer.flush(cut=not self.generated[-1].ends)
        self.answer = self._answer()
        if self.answer.finish_reason == "length" and self._max_tokens is None:
            cause = "kept repeating itself" if self._is_looping() else "filled the window"
            log.warning("An answer was cut after %s tokens, where it %s.", len(self.generated), cause)
        return piece, None

    def _is_looping(self) -> bool:
        return self.stop_on_loop and ends_in_a_loop([step.token for step in self.generated])

    def _next_step(self) -> TokenOutput | None:
        for event in () if self._detokenizer.stopped or self._is_looping() else self._steps:
            if isinstance(event, TokenOutput):
                self._decode_s = perf_counter() - self._first_token_time
                return event
            self.scored = event.logprobs
        return None

    def finish(self) -> Answer:
        while self.advance():
            pass
        assert self.answer is not None
        return self.answer

    @property
    def cached_tokens(self) -> int:
        """How many prompt tokens did not run through the model."""
        return self.prefill.cached_prefix + self.prefill.loaded(self.request.prompt)

    def stats(self) -> Stats:
        """The request's statistics so far. The answer need not be finished."""
        rate = (len(self.generated) - 1) / self._decode_s if self._decode_s else 0.0
        stats = self.prefill.stats(self.request, self._phases_ms, rate)
        if self.request.prompt.spans:
            return stats
        reason = "the template shows no passage as it is" if self.sources else "there are no passages to fuse"
        return replace(stats, fallback_reason=reason)

    def _answer(self) -> Answer:
        request, steps, prefill, prompt = self.request, self.generated, self.prefill, self.request.prompt
        return Answer(
            text=self._detokenizer.text,
            reasoning=self._detokenizer.reasoning,
            finish_reason="stop" if steps[-1].ends or self._detokenizer.stopped else "length",
            token_ids=[step.token for step in steps],
            prompt_token_ids=list(prompt.tokens),
            top_logprobs=[step.top_logprobs for step in steps] if request.sampling.top_logprobs else [],
            sources=self.sources,
            recomputed_positions=list(prefill.recomputed),
            stats=self.stats(),
        )


class Stream:
    """Iterates over an answer's text. `answer` is None until the last piece has been read."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    @property
    def answer(self) -> Answer | None:
        return self._generation.answer

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while output := self._generation.advance():
            if output[0].text:
                return output[0].text
        raise StopIteration

    def close(self) -> None:
        """Stop generating."""
        self._generation.close()
