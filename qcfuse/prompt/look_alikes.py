"""Telling from a prompt alone where its passages are too much alike for their cached KV to be trusted.

Passages that were encoded apart have never seen one another. If they have one wording, their keys are
nearly the same, and the model copies a value from the wrong one. Recomputing just their sentences removes
most of the error, but the choice between such values is so close that what is left still turns answers.
So where the question is about look-alikes, their passages are computed whole, unless they were encoded behind
their own kind (`templates.py`) and the question names one of them (`asked.py`).
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.asked import WHOLE_TOKENS, named, with_rivals
from qcfuse.prompt.spelling import QUESTION_MARKS, Spelled, Speller, sentences
from qcfuse.prompt.tokens import Prompt
from qcfuse.prompt.wordings import FEWEST_IN_A_CLAUSE, Sets, Wording, hashes, statements_of, stems_of

# Two statements are compared by the share of their words and marks that they have in common.
_LEAST_FOR_A_FORM, _ALIKE, _TWINS = 0.6, 0.7, 0.8
# A statement's relevance is how well it matches the question, as a share of the best in the cache.
_ASKED, _RELATED = 0.9, 0.5
_MANY = 3
"""Look-alikes in so many other passages are a list, of which a question can mean any entry."""
_MOST_ALIKE = 0.4
"""With more of the text than this in look-alikes, the question's words are no guide to what it needs."""
_MOST_ANSWERING = 2
_MOST_COMPARED = 64
"""So many statements are compared with all others for the question, and as many for the text as a whole."""
_MOST_NAMED = 0.25
"""A fact that makes up more of the text than this has few rivals, and is left to the method."""
_LEAST_OF_A_LIST = 0.6
"""With so much of the text in short passages, they may each give one fact of a kind, however it is worded."""
_MOST_FOR_A_CHOICE, _LEAST_RATIO = 0.395, 0.05
"""The share that is computed for a choice. With less than the second left, a probe does not pay."""


class _Family(NamedTuple):
    members: list[int]
    """A statement, and those of other passages that are worded like it. Some of them are cached."""
    passages: int
    """How many other passages."""
    twins: int
    """How many of those are worded almost the same."""
    forms: int
    """How many of those are the same form, word for word, with its few blanks filled in otherwise."""


def _is_one_form(first: Wording, second: Wording) -> bool:
    ours, theirs = hashes(first.shape), hashes(second.shape)
    return len(ours) == len(theirs) >= FEWEST_IN_A_CLAUSE and 3 * (ours == theirs).sum() >= 2 * len(ours)


class _Statements:
    """Those of the spans and, in a caller's own prompt, of the passages beside them that were not found.

    Each is known by its number.
    """

    def __init__(self, prompt: Prompt, spelled: Spelled, question: str, namespace: str) -> None:
        text, numbers = spelled.text, {chunk: number for number, chunk in enumerate(prompt.chunks)}
        edges = [spelled.starts[at] for span in prompt.spans for at in (span.start, span.end)]
        of_spans, history = list(map(numbers.get, prompt.chunks)), spelled.starts[prompt.history]
        self.wordings: list[Wording] = []
        table = []
        whole = range(len(text)) if prompt.found else spelled.chars(prompt.extent)
        for number, sentence in enumerate(sentences(text, whole), 1):
            own = text[sentence.start : sentence.stop]
            span, inside = divmod(bisect(edges, sentence[len(sentence) // 2]), 2)
            if (inside or (sentence.start >= history and own not in question)) and (
                found := statements_of(own, namespace if inside else None)
            ):
                table.append((sentence.start, of_spans[span] if inside else -number, len(found)))
                self.wordings += found
        starts, passages, counts = np.array(table, int).reshape(-1, 3).T
        self._text, self._firsts = text, counts.cumsum() - counts
        self._sentences = np.arange(len(counts)).repeat(counts)
        self._starts: list[int] = starts.repeat(counts).tolist()
        self.passages: list[int] = passages.repeat(counts).tolist()
        """Negative for text that is not cached."""
        self.is_whole = [wording.is_whole for wording in self.wordings]
        self._features = Sets([wording.features for wording in self.wordings])

    def chars(self, number: int) -> range:
        own, start = self.wordings[number].chars, self._starts[number]
        return range(start + own.start, start + own.stop)

    def relevance(self, question: str) -> NDArray[np.float64]:
        """By the rare words that a statement's sentence shares with the question. A clause must have one too.

        Instructions may stand beside the question, so its sentences with a question mark also count alone.
        """
        said = [question[own.start : own.stop] for own in sentences(question, range(len(question)))]
        asked = hashes(stems_of(" ".join(own for own in said if own[-1] in QUESTION_MARKS)))
        wanted = np.sort(hashes(stems_of(question)))
        has = Sets([wording.stems for wording in self.wordings]).having(wanted)
        whole = has[self._firsts] & np.array(self.is_whole)[self._firsts, None]
        weights = np.log(1 + len(whole) / whole.sum(0).clip(min=1))

        def shares(stems: NDArray[np.bool_]) -> NDArray[np.float64]:
            matches = (whole * weights * stems).sum(1)[self._sentences] * (has & stems).any(1)
            best = matches[np.array(self.passages) >= 0].max(initial=0)
            return matches / best if best else np.ones(len(matches))

        every = np.ones(len(wanted), bool)
        return np.maximum(shares(every), shares(np.isin(wanted, asked) if len(asked) else every))

    def families(self, numbers: Sequence[int]) -> Iterator[tuple[int, _Family]]:
        """Of those that have one."""
        likeness = self._features.likeness([self.wordings[number].features for number in numbers])
        near = likeness >= _LEAST_FOR_A_FORM
        for row in np.flatnonzero(near.sum(1) > 1).tolist():  # Each is like itself.
            alike = zip(np.flatnonzero(near[row]).tolist(), likeness[row, near[row]].tolist(), strict=True)
            if family := self._family(numbers[row], dict(alike)):
                yield numbers[row], family

    def _family(self, number: int, likeness: dict[int, float]) -> _Family | None:
        passage = self.passages
        is_form = {
            at: _is_one_form(self.wordings[number], self.wordings[at])
            for at in likeness
            if passage[at] != passage[number]
        }
        others = [at for at in is_form if is_form[at] or likeness[at] >= _ALIKE]
        members, passages = [number, *others], {passage[at] for at in others}
        # Two chunks that overlap have the very same sentence, and nothing to confuse.
        texts = {self._text[own.start : own.stop].strip() for own in map(self.chars, members)}
        if (len(texts) == 1 and len(passages) < 2) or not others or all(passage[at] < 0 for at in members):
            return None
        forms = {passage[at] for at in others if is_form[at]}
        twins = forms | {passage[at] for at in others if likeness[at] >= _TWINS}
        return _Family(members, len(passages), len(twins), len(forms))


def _is_decisive(is_whole: bool, relevance: float, family: _Family) -> bool:
    """Whether the answer may be a choice among this family. Clauses are often alike by chance."""
    if not is_whole:
        return relevance >= _ASKED and family.forms >= _MANY
    if relevance >= _ASKED:
        return bool(family.twins) or family.passages >= _MANY
    return family.forms >= _MANY


class Doubt(NamedTuple):
    positions: tuple[int, ...] = ()
    """Of the spans' tokens that must be computed. All of them, if nothing can be trusted."""
    choice_from: int | None = None
    """If the answer may be a choice among look-alikes: where the first stands, after any earlier turns."""
    most_ratio: float = 1.0
    """What may be recomputed besides."""


def doubt(
    prompt: Prompt,
    speller: Speller,
    namespace: str = "",
    *,
    with_company: bool = False,
    is_hybrid: bool = False,
) -> Doubt:
    """Passages have their company only if the method encodes them `with_company`.

    A hybrid's own selection already takes whole passages, so no fact is singled out for it.
    """
    spelled, question = speller.without_markup(prompt.tokens), speller.without_markup(prompt.question)
    marked, rivals, is_widespread = _look_alikes(prompt, spelled, question.text, namespace)
    asked, spans = [] if is_hybrid else named(prompt, spelled, question), prompt.spans
    suited = [span for span in spans if with_company and span.chunk.company]

    def is_suited(position: int) -> bool:
        return any(span.start <= position < span.end for span in suited)

    has_kin = bool(asked) and len(suited) > _MANY and is_suited(asked[0].start)
    holders = [s for s in spans if any(s.start <= own[len(own) // 2] < s.end for own in rivals)]
    if (rivals or is_widespread) and not (has_kin and all(is_suited(s.start) for s in holders or spans)):
        whole = marked.union(*asked, *(range(s.start, s.end) for s in (spans if is_widespread else holders)))
        first = min((own.start for own in rivals if own.start >= prompt.history), default=None)
        return Doubt(_cached(whole, prompt), first)
    short, cached = [span for span in spans if len(span.chunk.tokens) <= WHOLE_TOKENS], len(prompt.context)
    is_list = len(short) > _MANY and sum(span.length for span in short) > _LEAST_OF_A_LIST * cached
    if not (has_kin or (asked and is_list)):
        return Doubt(
            _cached(marked.union(*(own for own in asked[:1] if len(own) <= _MOST_NAMED * cached)), prompt)
        )
    kin = suited if has_kin else short
    chosen = with_rivals(asked, kin, prompt, spelled, int(_MOST_FOR_A_CHOICE * cached))
    choice_from = next((span.start for span in kin if span.start >= prompt.history), None)
    if not has_kin:
        return Doubt(_cached(chosen | marked, prompt), choice_from)
    left = _MOST_FOR_A_CHOICE - len(chosen) / cached
    return Doubt(tuple(sorted(chosen)), choice_from, left if left >= _LEAST_RATIO else 0.0)


def _cached(positions: set[int], prompt: Prompt) -> tuple[int, ...]:
    return tuple(filter(positions.__contains__, prompt.context)) if positions else ()


class _LookAlikes(NamedTuple):
    marked: set[int]
    """The positions of sentences that have look-alikes."""
    rivals: list[range]
    """The cached sentences among which the answer may be a choice."""
    is_widespread: bool
    """Whether so much of the text is alike that the question is no guide to what it needs."""


def _look_alikes(prompt: Prompt, spelled: Spelled, question: str, namespace: str) -> _LookAlikes:
    statements, marked, rivals = _Statements(prompt, spelled, question, namespace), list[int](), set[int]()
    if not (is_whole := statements.is_whole):
        return _LookAlikes(set(), [], False)

    ranked = (relevances := statements.relevance(question)).argsort(kind="stable").tolist()
    relevance: list[float] = relevances.tolist()
    for at, family in statements.families([n for n in ranked[-_MOST_COMPARED:] if relevance[n] >= _RELATED]):
        if _is_decisive(is_whole[at], relevance[at], family):
            rivals.update(own for own in family.members if statements.passages[own] >= 0)
        marked += family.members * (relevance[at] >= _ASKED)

    if prompt.tokens[-len(prompt.question) :] != prompt.question and relevance[ranked[0]] < _ASKED:
        # The question came first, as it does before a tool's result. In a full prefill the sentence that
        # repeats its words has seen it, and the answer is drawn to that sentence.
        answering = [
            at for at in ranked if relevance[at] >= _ASKED and statements.passages[at] >= 0 and is_whole[at]
        ]
        marked += answering[-_MOST_ANSWERING:]

    whole = list(compress(range(len(is_whole)), is_whole))
    sample, alike = whole[:: 1 + len(whole) // _MOST_COMPARED], 0
    for at, family in statements.families(sample):
        alike += len(statements.chars(at)) * bool(family.twins)
        marked += family.members * (family.twins >= _MANY)
    return _LookAlikes(
        set[int]().union(*map(spelled.tokens, map(statements.chars, set(marked)))),
        [spelled.tokens(statements.chars(own)) for own in sorted(rivals)],
        alike > _MOST_ALIKE * sum(len(statements.chars(at)) for at in sample),
    )
