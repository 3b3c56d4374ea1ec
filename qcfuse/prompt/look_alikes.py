"""Telling from a prompt alone where its passages are too much alike for their cached KV to be trusted.

Passages that were encoded apart have never seen one another. If they have one wording, their keys are
nearly the same, and the model copies a value from the wrong one. Recomputing just their sentences removes
most of the error, but the choice between such values is so close that what is left still turns answers.
So where the question is about look-alikes, their passages are computed whole, unless they were encoded behind
their own kind (`templates.py`) and the question names one of them (`asked.py`).
"""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import compress
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.offsets import QUESTION_MARKS, WORD, DecodedText, OffsetDecoder, sentences
from qcfuse.prompt.similarity import FEWEST_IN_A_CLAUSE, Sets, Statement, hashes, statements_of, stems_of
from qcfuse.prompt.tokens import Prompt, Span

# Finding the places in a prompt's passages that the question names.

_STEM = 5
"""A word that no passage has is looked for by so many of its first letters."""
_MAX_MENTIONS = 6
"""A word that stands more often than this singles nothing out."""
_MAX_WORDS = 128
_FACT_TOKENS, WHOLE_TOKENS = 56, 96
"""A name and its value are taken to stand within so many tokens, or anywhere in a passage so short."""
_PLACES = 3
"""How many facts are computed for a choice: those that the question names, and then their rivals."""
_MAX_NAMED_FACTS, _MATCHED_TOKENS = 2, 16

_WORD = re.compile(WORD)


def _folded(text: str) -> str:
    """Each character keeps its place."""
    return text.replace("\u0130", "i").replace("_", " ").lower()


def _mentions(word: str, text: str, within: range, *, whole: bool) -> list[int]:
    """Where it stands as a word or, unless it must be `whole`, opens one. It stops after too many."""
    found, at = list[int](), within.start - 1
    while len(found) <= _MAX_MENTIONS and (at := text.find(word, at + 1, within.stop)) >= 0:
        opens = not at or not _WORD.fullmatch(text, at - 1, at + 1)
        if opens and not (whole and text[at + len(word) :] and _WORD.fullmatch(text, at, at + len(word) + 1)):
            found.append(at)
    return found


def _around(position: int, span: Span, spelled: DecodedText) -> range:
    """The sentence with this token, and those after and before it as far as they fit in `_FACT_TOKENS`.

    A passage that is short, or that fills in a template, is taken whole.
    """
    passage = range(span.start, span.end)
    if span.chunk.template_primer or span.length <= WHOLE_TOKENS:
        return passage
    near = range(max(passage.start, position - _FACT_TOKENS), min(passage.stop, position + _FACT_TOKENS))
    starts = [spelled.tokens(own).start for own in sentences(spelled.text, spelled.chars(near))]
    edges = [near.start, *starts[1:], near.stop]
    first = bisect(edges, position) - 1
    stop = max(edge for edge in edges if edge <= max(edges[first] + _FACT_TOKENS, edges[first + 1]))
    return range(min(edge for edge in edges if edge >= min(stop - _FACT_TOKENS, edges[first])), stop)


def named(prompt: Prompt, spelled: DecodedText, question: DecodedText) -> list[range]:
    """The tokens around the question's rarest word, and then around the rarest that those lack.

    There are none if the first word stands in several places. A tokenizer numbers its pieces by how common
    they are, so their ids tell how rare a word is.
    """
    text, extent = _folded(spelled.text), spelled.chars(prompt.extent)
    starts = [span.start for span in prompt.spans]

    def span_at(position: int) -> Span:
        return prompt.spans[max(0, bisect(starts, position) - 1)]

    places: dict[str, list[int]] = {}
    weights: dict[str, float] = {}
    for match in list(_WORD.finditer(_folded(question.text)))[-_MAX_WORDS:]:
        if (word := match[0]) in places:
            continue
        found = _mentions(word, text, extent, whole=True)
        if not found and len(word) >= _STEM and word.isalpha():
            found = _mentions(word[:_STEM], text, extent, whole=False)
        tokens = [spelled.tokens(range(at, at + 1)).start for at in found]
        places[word] = own = [at for at in tokens if at < span_at(at).end]
        if own and len(found) <= _MAX_MENTIONS:
            ids = [prompt.question[at] for at in question.tokens(range(*match.span()))]
            spread = len({bisect(starts, at) for at in own})
            weights[word] = sum(log(1 + token / 500) for token in ids) / spread
    chosen: list[range] = []
    for word in sorted(weights, key=weights.__getitem__, reverse=True):
        if len(chosen) < _MAX_NAMED_FACTS and not any(at in own for own in chosen for at in places[word]):
            runs = {_around(at, span_at(at), spelled) for at in places[word]}
            matches = {
                run: sum(
                    weight for other, weight in weights.items() if any(at in run for at in places[other])
                )
                for run in runs
            }
            best = max(runs, key=lambda run: (matches[run], -run.start))
            if not (chosen or all(at in best for at in places[word])):
                break
            chosen.append(best)
    return chosen


def with_rivals(
    asked: Sequence[range], kin: Sequence[Span], prompt: Prompt, spelled: DecodedText, most: int
) -> set[int]:
    """The positions of the `asked` facts and of the first others of their kind, if those fit within `most`.

    Computed behind real rivals, a fact stands out from them as it does in a full prefill. The first in a
    prompt are the ones that the model is likeliest to confuse with it. Two facts are always computed whole.
    """
    chosen, wording = set[int]().union(*asked), prompt.tokens[asked[0].start : asked[0].stop]
    others = [span for span in kin if not any(span.start <= own.start < span.end for own in asked)]
    for number, span in enumerate(others[: _PLACES - len(asked)]):
        shared = np.isin(prompt.tokens[span.start : span.end], wording)
        middle = int(np.convolve(shared, np.ones(min(_MATCHED_TOKENS, span.length)), "same").argmax())
        rival = _around(span.start + middle, span, spelled)
        chosen.update(rival[: max(0, most - len(chosen))] if number + len(asked) > 1 else rival)
    return chosen


# Telling from a prompt alone where its passages are too much alike for their cached KV to be trusted.
#
# Passages that were encoded apart have never seen one another. If they have one wording, their keys are
# nearly the same, and the model copies a value from the wrong one. Recomputing just their sentences removes
# most of the error, but the choice between such values is so close that what is left still turns answers.
# So where the question is about look-alikes, their passages are computed whole, unless they were encoded behind
# their own kind (`templates.py`) and the question names one of them (`asked.py`).

# Two statements are compared by the share of their words and marks that they have in common.
_MIN_FOR_A_FORM, _ALIKE, _TWINS = 0.6, 0.7, 0.8
# A statement's relevance is how well it matches the question, as a share of the best in the cache.
_ASKED, _RELATED = 0.9, 0.5
_MANY = 3
"""Look-alikes in so many other passages are a list, of which a question can mean any entry."""
_MAX_ALIKE = 0.4
"""With more of the text than this in look-alikes, the question's words are no guide to what it needs."""
_MAX_ANSWERING = 2
_MAX_COMPARED = 64
"""So many statements are compared with all others for the question, and as many for the text as a whole."""
_MAX_NAMED_SHARE = 0.25
"""A fact that makes up more of the text than this has few rivals, and is left to the method."""
_MIN_OF_A_LIST = 0.6
"""With so much of the text in short passages, they may each give one fact of a kind, however it is worded."""
_MAX_FOR_A_CHOICE, _MIN_RATIO = 0.395, 0.05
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


def _is_one_form(first: Statement, second: Statement) -> bool:
    ours, theirs = hashes(first.shape), hashes(second.shape)
    return len(ours) == len(theirs) >= FEWEST_IN_A_CLAUSE and 3 * (ours == theirs).sum() >= 2 * len(ours)


class _Statements:
    """Those of the spans and, in a caller's own prompt, of the passages beside them that were not found.

    Each is known by its number.
    """

    def __init__(self, prompt: Prompt, spelled: DecodedText, question: str, namespace: str) -> None:
        text, numbers = spelled.text, {chunk: number for number, chunk in enumerate(prompt.chunks)}
        edges = [spelled.starts[at] for span in prompt.spans for at in (span.start, span.end)]
        of_spans, history = list(map(numbers.get, prompt.chunks)), spelled.starts[prompt.history]
        self.wordings: list[Statement] = []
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
        near = likeness >= _MIN_FOR_A_FORM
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


class ForcedTokens(NamedTuple):
    positions: tuple[int, ...] = ()
    """Of the spans' tokens that must be computed. All of them, if nothing can be trusted."""
    choice_from: int | None = None
    """If the answer may be a choice among look-alikes: where the first stands, after any earlier turns."""
    max_ratio: float = 1.0
    """What may be recomputed besides."""


def find_forced_tokens(
    prompt: Prompt,
    offset_decoder: OffsetDecoder,
    namespace: str = "",
    *,
    with_template_primer: bool = False,
    is_hybrid: bool = False,
) -> ForcedTokens:
    """Passages have their company only if the method encodes them `with_template_primer`.

    A hybrid's own selection already takes whole passages, so no fact is singled out for it.
    """
    spelled, question = (
        offset_decoder.without_markup(prompt.tokens),
        offset_decoder.without_markup(prompt.question),
    )
    marked, rivals, is_widespread = _look_alikes(prompt, spelled, question.text, namespace)
    asked, spans = [] if is_hybrid else named(prompt, spelled, question), prompt.spans
    suited = [span for span in spans if with_template_primer and span.chunk.template_primer]

    def is_suited(position: int) -> bool:
        return any(span.start <= position < span.end for span in suited)

    has_kin = bool(asked) and len(suited) > _MANY and is_suited(asked[0].start)
    holders = [s for s in spans if any(s.start <= own[len(own) // 2] < s.end for own in rivals)]
    if (rivals or is_widespread) and not (has_kin and all(is_suited(s.start) for s in holders or spans)):
        whole = marked.union(*asked, *(range(s.start, s.end) for s in (spans if is_widespread else holders)))
        first = min((own.start for own in rivals if own.start >= prompt.history), default=None)
        return ForcedTokens(_cached(whole, prompt), first)
    short, cached = [span for span in spans if len(span.chunk.tokens) <= WHOLE_TOKENS], len(prompt.context)
    is_list = len(short) > _MANY and sum(span.length for span in short) > _MIN_OF_A_LIST * cached
    if not (has_kin or (asked and is_list)):
        return ForcedTokens(
            _cached(
                marked.union(*(own for own in asked[:1] if len(own) <= _MAX_NAMED_SHARE * cached)), prompt
            )
        )
    kin = suited if has_kin else short
    chosen = with_rivals(asked, kin, prompt, spelled, int(_MAX_FOR_A_CHOICE * cached))
    choice_from = next((span.start for span in kin if span.start >= prompt.history), None)
    if not has_kin:
        return ForcedTokens(_cached(chosen | marked, prompt), choice_from)
    left = _MAX_FOR_A_CHOICE - len(chosen) / cached
    return ForcedTokens(tuple(sorted(chosen)), choice_from, left if left >= _MIN_RATIO else 0.0)


def _cached(positions: set[int], prompt: Prompt) -> tuple[int, ...]:
    return tuple(filter(positions.__contains__, prompt.context)) if positions else ()


class _LookAlikes(NamedTuple):
    marked: set[int]
    """The positions of sentences that have look-alikes."""
    rivals: list[range]
    """The cached sentences among which the answer may be a choice."""
    is_widespread: bool
    """Whether so much of the text is alike that the question is no guide to what it needs."""


def _look_alikes(prompt: Prompt, spelled: DecodedText, question: str, namespace: str) -> _LookAlikes:
    statements, marked, rivals = _Statements(prompt, spelled, question, namespace), list[int](), set[int]()
    if not (is_whole := statements.is_whole):
        return _LookAlikes(set(), [], False)

    ranked = (relevances := statements.relevance(question)).argsort(kind="stable").tolist()
    relevance: list[float] = relevances.tolist()
    for at, family in statements.families([n for n in ranked[-_MAX_COMPARED:] if relevance[n] >= _RELATED]):
        if _is_decisive(is_whole[at], relevance[at], family):
            rivals.update(own for own in family.members if statements.passages[own] >= 0)
        marked += family.members * (relevance[at] >= _ASKED)

    if prompt.tokens[-len(prompt.question) :] != prompt.question and relevance[ranked[0]] < _ASKED:
        # The question came first, as it does before a tool's result. In a full prefill the sentence that
        # repeats its words has seen it, and the answer is drawn to that sentence.
        answering = [
            at for at in ranked if relevance[at] >= _ASKED and statements.passages[at] >= 0 and is_whole[at]
        ]
        marked += answering[-_MAX_ANSWERING:]

    whole = list(compress(range(len(is_whole)), is_whole))
    sample, alike = whole[:: 1 + len(whole) // _MAX_COMPARED], 0
    for at, family in statements.families(sample):
        alike += len(statements.chars(at)) * bool(family.twins)
        marked += family.members * (family.twins >= _MANY)
    return _LookAlikes(
        set[int]().union(*map(spelled.tokens, map(statements.chars, set(marked)))),
        [spelled.tokens(statements.chars(own)) for own in sorted(rivals)],
        alike > _MAX_ALIKE * sum(len(statements.chars(at)) for at in sample),
    )
