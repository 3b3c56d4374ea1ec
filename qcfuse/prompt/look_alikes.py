"""Telling from a prompt alone where its passages are too much alike for their cached KV to be trusted.

Passages that were encoded apart have never seen one another. If they have one wording, their keys are
nearly the same, and the model copies a value from the wrong one. Recomputing just their sentences removes
most of the error, but the choice between such values is so close that what is left still turns answers.
So where the question is about look-alikes, nothing is reused.
"""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import log
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from qcfuse.prompt.spelling import QUESTION_MARKS, WORD, Spelled, Speller, sentences
from qcfuse.prompt.tokens import Prompt
from qcfuse.prompt.wordings import Wordings

_CLAUSE = re.compile(r"(?:[^,;|()\uff0c\uff1b]++|,(?! ))+")
_FEWEST_ATOMS, _FEWEST_IN_A_CLAUSE = 3, 5
_STEM = 5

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


class _Statement(NamedTuple):
    """A sentence, a line or a clause."""

    chars: range
    sentence: range
    passage: int
    """Negative for text that is not cached."""


def _statements(prompt: Prompt, spelled: Spelled, question: str) -> Iterator[_Statement]:
    """Of the spans and, in a caller's own prompt, of the passages beside them that were not found."""
    text, numbers = spelled.text, {chunk: number for number, chunk in enumerate(prompt.chunks)}
    edges = [spelled.starts[at] for span in prompt.spans for at in (span.start, span.end)]
    whole = range(len(text)) if prompt.found else spelled.chars(prompt.extent)
    for number, sentence in enumerate(sentences(text, whole), 1):
        own = text[sentence.start : sentence.stop]
        span, inside = divmod(bisect(edges, sentence[len(sentence) // 2]), 2)
        if not inside and (sentence.start < spelled.starts[prompt.history] or own in question):
            continue
        passage = numbers[prompt.spans[span].chunk] if inside else -number
        clauses = [range(*clause.span()) for clause in _CLAUSE.finditer(text, sentence.start, sentence.stop)]
        yield from (_Statement(chars, sentence, passage) for chars in dict.fromkeys([sentence, *clauses]))


def _stems(text: str) -> set[str]:
    """Short words in small letters are left out, since they say nothing of what is asked."""
    words = re.findall(WORD, re.sub(r"(?:^|(?<=[.:?!] ))[A-Z][a-z]", lambda first: first[0].lower(), text))
    return {
        word.lower()[:_STEM] for word in words if len(word) > 3 or not (word.isascii() and word.islower())
    }


def _relevance(statements: Sequence[_Statement], text: str, question: str) -> list[float]:
    """By the rare words that a statement's sentence shares with the question. A clause must have one too.

    Instructions may stand beside the question, so the sentences that have a question mark also count alone.
    """
    said = [question[own.start : own.stop] for own in sentences(question, range(len(question)))]
    wanted, asked = _stems(question), _stems(" ".join(own for own in said if own[-1] in QUESTION_MARKS))
    texts = {s.chars: text[s.chars.start : s.chars.stop] for s in statements}
    own = {  # The search is much quicker than taking a text's stems.
        at: wanted & _stems(t) if any(map(t.lower().__contains__, wanted)) else set()
        for at, t in texts.items()
    }
    whole = {s.sentence: own.get(s.sentence, set()) for s in statements}
    counts = Counter(stem for stems in whole.values() for stem in stems)

    def shares(stems: set[str]) -> list[float]:
        weights = {stem: log(1 + len(whole) / count) * (stem in stems) for stem, count in counts.items()}
        matches = [
            sum(map(weights.__getitem__, whole[s.sentence])) if own[s.chars] & stems else 0
            for s in statements
        ]
        best = max((match for match, s in zip(matches, statements, strict=True) if s.passage >= 0), default=0)
        return [match / best if best else 1.0 for match in matches]

    return list(map(max, shares(wanted), shares(asked or wanted)))


class _Family(NamedTuple):
    members: list[_Statement]
    """A statement, and those of other passages that are worded like it. Some of them are cached."""
    passages: int
    """How many other passages."""
    twins: int
    """How many of those are worded almost the same."""
    forms: int
    """How many of those are the same form, word for word, with its few blanks filled in otherwise."""


class _Comparer:
    def __init__(self, statements: Sequence[_Statement], text: str) -> None:
        self._text, self._wordings = text, Wordings([text[s.chars.start : s.chars.stop] for s in statements])
        self._long = {
            at: s
            for at, s in enumerate(statements)
            if len(self._wordings.shape(at))
            >= (_FEWEST_ATOMS if s.chars == s.sentence else _FEWEST_IN_A_CLAUSE)
        }
        self.statements = {statement: at for at, statement in self._long.items()}
        """Those that are long enough to compare, with their numbers."""

    def _is_one_form(self, first: _Statement, second: _Statement) -> bool:
        ours, theirs = (self._wordings.shape(self.statements[own]) for own in (first, second))
        return len(ours) == len(theirs) >= _FEWEST_IN_A_CLAUSE and 3 * sum(ours == theirs) >= 2 * len(ours)

    def families(self, statements: Sequence[_Statement]) -> Iterator[tuple[_Statement, _Family]]:
        """Of those that have one."""
        likeness = self._wordings.likeness([self.statements[own] for own in statements])
        near = likeness >= _LEAST_FOR_A_FORM
        for row in np.flatnonzero(near.sum(1) > 1).tolist():  # Each is like itself.
            alike = {at: likeness[row, at] for at in np.flatnonzero(near[row]).tolist()}
            if family := self._family(statements[row], alike):
                yield statements[row], family

    def _family(self, statement: _Statement, likeness: Mapping[int, float]) -> _Family | None:
        others = [
            (other, like)
            for at, like in likeness.items()
            if (other := self._long.get(at, statement)).passage != statement.passage
            and (like >= _ALIKE or self._is_one_form(statement, other))
        ]
        members, passages = [statement, *(other for other, _ in others)], {o.passage for o, _ in others}
        # Two chunks that overlap have the very same sentence, and nothing to confuse.
        texts = {self._text[member.chars.start : member.chars.stop].strip() for member in members}
        if (len(texts) == 1 and len(passages) < 2) or not others or all(m.passage < 0 for m in members):
            return None
        forms = {other.passage for other, _ in others if self._is_one_form(statement, other)}
        twins = forms | {other.passage for other, like in others if like >= _TWINS}
        return _Family(members, len(passages), len(twins), len(forms))


def _is_decisive(statement: _Statement, relevance: float, family: _Family) -> bool:
    """Whether the answer may be a choice among this family. Clauses are often alike by chance."""
    if statement.chars != statement.sentence:
        return relevance >= _ASKED and family.forms >= _MANY
    if relevance >= _ASKED:
        return bool(family.twins) or family.passages >= _MANY
    return family.forms >= _MANY


def distrusted(prompt: Prompt, speller: Speller) -> tuple[int, ...]:
    """The positions of the spans' tokens that must be computed. All of them, if nothing can be trusted."""
    spelled, question = speller.without_markup(prompt.tokens), speller.without_markup(prompt.question).text
    comparer, marked = (
        _Comparer(list(_statements(prompt, spelled, question)), spelled.text),
        list[_Statement](),
    )
    if not (statements := list(comparer.statements)):
        return ()

    ranked = sorted(
        zip(_relevance(statements, spelled.text, question), statements, strict=True), key=itemgetter(0)
    )
    related = {s: relevance for relevance, s in ranked[-_MOST_COMPARED:] if relevance >= _RELATED}
    for statement, family in comparer.families(list(related)):
        if _is_decisive(statement, related[statement], family):
            return prompt.context
        marked += family.members * (related[statement] >= _ASKED)

    if prompt.tokens[-len(prompt.question) :] != prompt.question and ranked[0][0] < _ASKED:
        # The question came first, as it does before a tool's result. In a full prefill the sentence that
        # repeats its words has seen it, and the answer is drawn to that sentence.
        cached = [
            s for relevance, s in ranked if relevance >= _ASKED and s.passage >= 0 and s.chars == s.sentence
        ]
        marked += cached[-_MOST_ANSWERING:]

    whole = [statement for statement in statements if statement.chars == statement.sentence]
    sample, alike = whole[:: 1 + len(whole) // _MOST_COMPARED], 0
    for statement, family in comparer.families(sample):
        alike += len(statement.chars) * bool(family.twins)
        marked += family.members * (family.twins >= _MANY)
    if alike > _MOST_ALIKE * sum(len(statement.chars) for statement in sample):
        return prompt.context
    positions = {at for chars in {statement.chars for statement in marked} for at in spelled.tokens(chars)}
    return tuple(filter(positions.__contains__, prompt.context)) if positions else ()
