"""Choosing the tokens that must be recomputed because a prompt's passages look alike.

Take "The rope store has the code 3092" and "The net store has the code 7751". Encoded apart, they get nearly
the same keys, so the model may copy the code from the wrong one. Recomputing just those sentences removes
most of the error, but the choice is so close that the rest still changes answers. So if the question is about
look-alikes, their passages are computed whole, unless they have a template primer (similarity.py) and the
question names one of them. Start reading at `find_forced_tokens`.
"""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.offsets import QUESTION_MARKS, WORD, DecodedText, OffsetDecoder, sentences
from qcfuse.prompt.similarity import (
    MIN_CLAUSE_ATOMS,
    HashSets,
    Statement,
    statements_of,
    stems_of,
    unpack_hashes,
)
from qcfuse.prompt.tokens import Prompt, Span

_STEM_LETTERS = 5  # If no passage has a word of the question, look for this many of its first letters.
_MAX_MENTIONS = 6  # A word that occurs more often than this identifies no fact.
_MAX_WORDS = 128
_FACT_TOKENS, SHORT_PASSAGE_TOKENS = 56, 96
"""A name and its value are assumed to lie within 56 tokens, or anywhere in a passage of up to 96."""
_FACTS_PER_CHOICE = 3  # How many facts to compute: those that the question names, and then rivals.
_MAX_NAMED_FACTS, _MATCHED_TOKENS = 2, 16

_WORD, _BULLET = re.compile(WORD), re.compile(r"^[*#\u2022-]+ (?!\d)")

# The similarity of two statements is the share of words and punctuation that they have in common.
_FORM_SIMILARITY, _ALIKE_SIMILARITY, _TWIN_SIMILARITY = 0.6, 0.7, 0.8
# A statement's relevance is how well it matches the question, relative to the best cached statement.
_ASKED_ABOUT, _RELATED = 0.9, 0.5
_MANY = 3  # Look-alikes in this many other passages form a list, and a question may mean any entry.
_WIDESPREAD_SHARE = 0.4
"""If look-alikes exceed this share of the text, the question's words do not show what it needs."""
_MAX_ANSWERING = 2
_MAX_COMPARED = 64  # How many relevant statements, and how many sampled ones, are compared with all others.
_MAX_NAMED_SHARE = 0.25  # A fact longer than this share of the text has few rivals, so is not forced.
_LIST_SHARE = 0.6  # Short passages that fill this much of the text count as a list, however worded.
_CHOICE_SHARE, _MIN_RATIO = 0.395, 0.05
"""The share of tokens to compute for a choice. If less than `_MIN_RATIO` of it is left, skip the probe."""


def _folded(text: str) -> str:
    """Lower-case a text for searching, with every character at the same offset as before."""
    return text.replace("\u0130", "i").replace("_", " ").lower()


def _mentions(word: str, text: str, within: range, *, whole: bool) -> list[int]:
    """The offsets of `word` as a whole word or, unless `whole`, as a prefix. It stops after too many."""
    found, pos = list[int](), within.start - 1
    while len(found) <= _MAX_MENTIONS and (pos := text.find(word, pos + 1, within.stop)) >= 0:
        opens = not pos or not _WORD.fullmatch(text, pos - 1, pos + 1)
        if opens and not (
            whole and text[pos + len(word) :] and _WORD.fullmatch(text, pos, pos + len(word) + 1)
        ):
            found.append(pos)
    return found


def _fact_around(position: int, span: Span, decoded: DecodedText) -> range:
    """The sentence that has this token, with as many neighbouring sentences as fit in `_FACT_TOKENS`.

    A passage that is short, or that has a template primer, is taken whole.
    """
    passage = range(span.start, span.end)
    if span.chunk.template_primer or span.length <= SHORT_PASSAGE_TOKENS:
        return passage
    near = range(max(passage.start, position - _FACT_TOKENS), min(passage.stop, position + _FACT_TOKENS))
    starts = [decoded.tokens(sentence).start for sentence in sentences(decoded.text, decoded.chars(near))]
    edges = [near.start, *starts[1:], near.stop]
    first = bisect(edges, position) - 1
    stop = max(edge for edge in edges if edge <= max(edges[first] + _FACT_TOKENS, edges[first + 1]))
    return range(min(edge for edge in edges if edge >= min(stop - _FACT_TOKENS, edges[first])), stop)


def named_facts(prompt: Prompt, decoded: DecodedText, question: DecodedText) -> list[range]:
    """The positions of up to two facts that the question names, judged by its rarest words.

    For "What is the rope store's code?", the first is the text around "rope". The second surrounds the rarest
    word that the first lacks. There are none if the rarest word occurs in several places. Tokenizers give
    common pieces low ids, so the ids tell how rare a word is.
    """
    text, extent = _folded(decoded.text), decoded.chars(prompt.extent)
    starts = [span.start for span in prompt.spans]

    def span_at(position: int) -> Span:
        return prompt.spans[max(0, bisect(starts, position) - 1)]

    mentions: dict[str, list[int]] = {}
    weights: dict[str, float] = {}
    for match in list(_WORD.finditer(_folded(question.text)))[-_MAX_WORDS:]:
        if (word := match[0]) in mentions:
            continue
        found = _mentions(word, text, extent, whole=True)
        if not found and len(word) >= _STEM_LETTERS and word.isalpha():
            found = _mentions(word[:_STEM_LETTERS], text, extent, whole=False)
        tokens = [decoded.tokens(range(char, char + 1)).start for char in found]
        mentions[word] = positions = [pos for pos in tokens if pos < span_at(pos).end]
        if positions and len(found) <= _MAX_MENTIONS:
            ids = [prompt.question[i] for i in question.tokens(range(*match.span()))]
            spread = len({bisect(starts, pos) for pos in positions})
            weights[word] = sum(log(1 + token / 500) for token in ids) / spread
    chosen: list[range] = []
    for word in sorted(weights, key=weights.__getitem__, reverse=True):
        if len(chosen) < _MAX_NAMED_FACTS and not any(pos in run for run in chosen for pos in mentions[word]):
            runs = {_fact_around(pos, span_at(pos), decoded) for pos in mentions[word]}
            scores = {
                run: sum(weights[other] for other in weights if any(pos in run for pos in mentions[other]))
                for run in runs
            }
            best = max(runs, key=lambda run: (scores[run], -run.start))
            if not (chosen or all(pos in best for pos in mentions[word])):
                break
            chosen.append(best)
    return chosen


def facts_with_rivals(
    asked: Sequence[range], similar: Sequence[Span], prompt: Prompt, decoded: DecodedText, budget: int
) -> set[int]:
    """The positions of the `asked` facts, and of the matching facts in the first other `similar` passages.

    A fact that is computed with real rivals stands out from them as it does in a full prefill. The model most
    often confuses it with the first ones. Two facts are always whole, and a third is cut to `budget`.
    """
    chosen, wording = set[int]().union(*asked), prompt.tokens[asked[0].start : asked[0].stop]
    others = [span for span in similar if not any(span.start <= fact.start < span.end for fact in asked)]
    for number, span in enumerate(others[: _FACTS_PER_CHOICE - len(asked)]):
        shared = np.isin(prompt.tokens[span.start : span.end], wording)
        middle = int(np.convolve(shared, np.ones(min(_MATCHED_TOKENS, span.length)), "same").argmax())
        rival = _fact_around(span.start + middle, span, decoded)
        chosen.update(rival[: max(0, budget - len(chosen))] if number + len(asked) > 1 else rival)
    return chosen


class _Family(NamedTuple):
    """A statement and its look-alikes in other passages. At least one of them is cached."""

    members: list[int]  # The statements' indices.
    passages: int  # How many other passages have a look-alike.
    twins: int  # How many of those passages have one with almost the same wording.
    forms: int  # How many have the same form: word for word, apart from a few blanks.
    recurs: bool  # Whether any one passage has many of the members.


def _is_same_form(first: Statement, second: Statement) -> bool:
    shape, other = unpack_hashes(first.shape), unpack_hashes(second.shape)
    return len(shape) == len(other) >= MIN_CLAUSE_ATOMS and 3 * (shape == other).sum() >= 2 * len(shape)


class _Statements:
    """A prompt's sentences and clauses, by index. In find mode, uncached text beside spans counts too."""

    def __init__(self, prompt: Prompt, decoded: DecodedText, question: str, namespace: str) -> None:
        text, numbers = decoded.text, {chunk: number for number, chunk in enumerate(prompt.chunks)}
        edges = [decoded.starts[pos] for span in prompt.spans for pos in (span.start, span.end)]
        span_passages, history = list(map(numbers.get, prompt.chunks)), decoded.starts[prompt.history]
        self.statements: list[Statement] = []
        table = []
        whole = range(len(text)) if prompt.find_mode else decoded.chars(prompt.extent)
        for number, sentence in enumerate(sentences(text, whole), 1):
            content = text[sentence.start : sentence.stop]
            span, inside = divmod(bisect(edges, sentence[len(sentence) // 2]), 2)
            if (inside or (sentence.start >= history and content not in question)) and (
                found := statements_of(content, namespace if inside else None)
            ):
                table.append((sentence.start, span_passages[span] if inside else -number, len(found)))
                self.statements += found
        starts, passages, counts = np.array(table, int).reshape(-1, 3).T
        self._text, self._firsts = text, counts.cumsum() - counts
        self._sentences = np.arange(len(counts)).repeat(counts)
        self._starts: list[int] = starts.repeat(counts).tolist()
        self.passages: list[int] = passages.repeat(counts).tolist()  # Negative for text that is not cached.
        self.is_whole = [wording.is_whole for wording in self.statements]
        self._features = HashSets([wording.features for wording in self.statements])
        self._known_editions: dict[int, set[int]] = {}

    def chars(self, number: int) -> range:
        in_sentence, start = self.statements[number].chars, self._starts[number]
        return range(start + in_sentence.start, start + in_sentence.stop)

    def relevance(self, question: str) -> NDArray[np.float64]:
        """Score each statement by the rare words that its sentence shares with the question.

        A clause must have such a word itself. Instructions may stand beside the question, so the sentences
        that end in a question mark are also scored alone, and the higher score counts.
        """
        parts = [question[chars.start : chars.stop] for chars in sentences(question, range(len(question)))]
        asked = unpack_hashes(stems_of(" ".join(part for part in parts if part[-1] in QUESTION_MARKS)))
        wanted = np.sort(unpack_hashes(stems_of(question)))
        has = HashSets([wording.stems for wording in self.statements]).having(wanted)
        whole = has[self._firsts] & np.array(self.is_whole)[self._firsts, None]
        weights = np.log(1 + len(whole) / whole.sum(0).clip(min=1))

        def shares(stems: NDArray[np.bool_]) -> NDArray[np.float64]:
            matches = (whole * weights * stems).sum(1)[self._sentences] * (has & stems).any(1)
            best = matches[np.array(self.passages) >= 0].max(initial=0)
            return matches / best if best else np.ones(len(matches))

        every = np.ones(len(wanted), bool)
        return np.maximum(shares(every), shares(np.isin(wanted, asked) if len(asked) else every))

    def families(self, numbers: Sequence[int]) -> Iterator[tuple[int, _Family]]:
        """Yield each of these statements that has look-alikes, with its family."""
        likeness = self._features.similarity([self.statements[number].features for number in numbers])
        near = likeness >= _FORM_SIMILARITY
        for row in np.flatnonzero(near.sum(1) > 1).tolist():  # Each is like itself.
            alike = zip(np.flatnonzero(near[row]).tolist(), likeness[row, near[row]].tolist(), strict=True)
            if family := self._family(numbers[row], dict(alike)):
                yield numbers[row], family

    def _wording(self, number: int) -> str:
        chars = self.chars(number)
        return _BULLET.sub("", self._text[chars.start : chars.stop].strip())

    def _is_copy(self, first: int, second: int) -> bool:
        """Whether two statements have the same text, or are parts of sentences that do."""
        own, other = self._firsts[self._sentences[[first, second]]].tolist()
        return self._wording(first) == self._wording(second) or (
            self.is_whole[own] and self.is_whole[other] and self._wording(own) == self._wording(other)
        )

    def _editions(self, passage: int) -> set[int]:
        """The passages that have one of this passage's sentences only in a slightly changed form."""
        if passage not in self._known_editions:
            own = [i for i, other in enumerate(self.passages) if other == passage and self.is_whole[i]]
            likeness = self._features.similarity([self.statements[i].features for i in own[:_MAX_COMPARED]])
            editions = self._known_editions[passage] = set[int]()
            for number, row in zip(own, likeness, strict=False):
                near = np.flatnonzero((row >= _ALIKE_SIMILARITY) & self.is_whole).tolist()
                unchanged = {self.passages[i] for i in near if self._is_copy(number, i)}
                editions |= {self.passages[i] for i in near} - unchanged
        return self._known_editions[passage]

    def _family(self, number: int, likeness: dict[int, float]) -> _Family | None:
        passage = self.passages
        is_form = {
            i: _is_same_form(self.statements[number], self.statements[i])
            for i in likeness
            if passage[i] != passage[number]
        }
        others = [i for i in is_form if is_form[i] or likeness[i] >= _ALIKE_SIMILARITY]
        # Chunks that overlap share whole sentences, and have nothing to confuse. But a shared sentence is a
        # warning if many passages have it, or if its passages are editions of one text.
        copies = {i for i in others if self._is_copy(number, i)}
        if 0 < len({passage[i] for i in copies}) < _MANY:
            editions = self._editions(passage[number])
            others = [i for i in others if i not in copies or passage[i] in editions]
        members, passages = [number, *others], {passage[i] for i in others}
        if not others or all(passage[i] < 0 for i in members):
            return None
        forms = {passage[i] for i in others if is_form[i]}
        twins = forms | {passage[i] for i in others if likeness[i] >= _TWIN_SIMILARITY}
        held = Counter(passage[i] for i in members if self.is_whole[i])
        return _Family(members, len(passages), len(twins), len(forms), max(held.values(), default=0) >= _MANY)


def _is_decisive(is_whole: bool, relevance: float, family: _Family) -> bool:
    """Whether the answer may be a choice among this family. Clauses are often alike by chance."""
    if not is_whole:
        return relevance >= _ASKED_ABOUT and family.forms >= _MANY
    if relevance >= _ASKED_ABOUT:
        return bool(family.twins) or family.passages >= _MANY
    return family.forms >= _MANY


class ForcedTokens(NamedTuple):
    """The tokens of a prompt that are recomputed whatever the ratio."""

    positions: tuple[int, ...] = ()  # Within the spans. It has all of them if no cached KV can be trusted.
    look_alikes_start: int | None = None
    """If the answer may be a choice among look-alikes: the position of the first, after any earlier turns."""
    max_ratio: float = 1.0  # The highest ratio that the method may recompute on top of them.


def find_forced_tokens(
    prompt: Prompt,
    offset_decoder: OffsetDecoder,
    namespace: str = "",
    *,
    with_template_primer: bool = False,
    is_hybrid: bool = False,
) -> ForcedTokens:
    """Decide from the prompt's text which cached tokens cannot be trusted.

    `with_template_primer` says whether the method encodes passages behind their template primers. No named
    fact is forced for a hybrid model, whose selection already takes whole passages.
    """
    decoded = offset_decoder.without_markup(prompt.tokens)
    question = offset_decoder.without_markup(prompt.question)
    marked, rivals, is_widespread = _find_look_alikes(prompt, decoded, question.text, namespace)
    asked, spans = [] if is_hybrid else named_facts(prompt, decoded, question), prompt.spans
    primed = [span for span in spans if with_template_primer and span.chunk.template_primer]

    def is_primed(position: int) -> bool:
        return any(span.start <= position < span.end for span in primed)

    fact_primed = bool(asked) and len(primed) > _MANY and is_primed(asked[0].start)
    holders = [s for s in spans if any(s.start <= run[len(run) // 2] < s.end for run in rivals)]
    if (rivals or is_widespread) and not (fact_primed and all(is_primed(s.start) for s in holders or spans)):
        # The answer may be a choice among look-alikes, and no template primer helps: force whole passages.
        whole = marked.union(*asked, *(range(s.start, s.end) for s in (spans if is_widespread else holders)))
        first = min((run.start for run in rivals if run.start >= prompt.history), default=None)
        return ForcedTokens(_within_spans(whole, prompt), first)
    short, cached = (
        [span for span in spans if len(span.chunk.tokens) <= SHORT_PASSAGE_TOKENS],
        len(prompt.context),
    )
    is_list = len(short) > _MANY and sum(span.length for span in short) > _LIST_SHARE * cached
    if not (fact_primed or (asked and is_list)):
        # The usual case: force the look-alike sentences, if any, and the fact that the question names.
        facts = (fact for fact in asked[:1] if len(fact) <= _MAX_NAMED_SHARE * cached)
        return ForcedTokens(_within_spans(marked.union(*facts), prompt))
    # The question picks one fact from several of a kind: force it and its first rivals.
    similar = primed if fact_primed else short
    chosen = facts_with_rivals(asked, similar, prompt, decoded, int(_CHOICE_SHARE * cached))
    look_alikes_start = next((span.start for span in similar if span.start >= prompt.history), None)
    if not fact_primed:
        return ForcedTokens(_within_spans(chosen | marked, prompt), look_alikes_start)
    left = _CHOICE_SHARE - len(chosen) / cached
    return ForcedTokens(tuple(sorted(chosen)), look_alikes_start, left if left >= _MIN_RATIO else 0.0)


def _within_spans(positions: set[int], prompt: Prompt) -> tuple[int, ...]:
    return tuple(filter(positions.__contains__, prompt.context)) if positions else ()


class _LookAlikes(NamedTuple):
    marked: set[int]  # The positions of the sentences that have look-alikes.
    rivals: list[range]  # The cached sentences among which the answer may be a choice.
    is_widespread: bool  # See `_WIDESPREAD_SHARE`.


def _find_look_alikes(prompt: Prompt, decoded: DecodedText, question: str, namespace: str) -> _LookAlikes:
    """Find look-alikes of the statements that match the question, then of a sample of all sentences."""
    statements, marked, rivals = _Statements(prompt, decoded, question, namespace), list[int](), set[int]()
    if not (is_whole := statements.is_whole):
        return _LookAlikes(set(), [], False)

    ranked = (relevances := statements.relevance(question)).argsort(kind="stable").tolist()
    relevance: list[float] = relevances.tolist()
    for i, family in statements.families([n for n in ranked[-_MAX_COMPARED:] if relevance[n] >= _RELATED]):
        if _is_decisive(is_whole[i], relevance[i], family):
            rivals.update(member for member in family.members if statements.passages[member] >= 0)
        marked += family.members * (relevance[i] >= _ASKED_ABOUT)

    if prompt.tokens[-len(prompt.question) :] != prompt.question and relevance[ranked[0]] < _ASKED_ABOUT:
        # The question precedes the passages, as with a tool's result. In a full prefill, the sentence that
        # repeats its words has attended to it and draws the answer, so that sentence is computed too.
        answering = [
            i for i in ranked if relevance[i] >= _ASKED_ABOUT and statements.passages[i] >= 0 and is_whole[i]
        ]
        marked += answering[-_MAX_ANSWERING:]

    whole = list(compress(range(len(is_whole)), is_whole))
    sample, alike = whole[:: 1 + len(whole) // _MAX_COMPARED], 0
    for i, family in statements.families(sample):
        alike += len(statements.chars(i)) * bool(family.twins)
        # A kind of line that recurs within a passage, as short replies do, was encoded among its like.
        marked += family.members * (family.twins >= _MANY and not family.recurs)
    return _LookAlikes(
        set[int]().union(*map(decoded.tokens, map(statements.chars, set(marked)))),
        [decoded.tokens(statements.chars(member)) for member in sorted(rivals)],
        alike > _WIDESPREAD_SHARE * sum(len(statements.chars(i)) for i in sample),
    )
