"""Finding the places in a prompt's passages that the question names."""

import re
from bisect import bisect
from collections.abc import Sequence
from math import log

import numpy as np

from qcfuse.prompt.spelling import WORD, Spelled, sentences
from qcfuse.prompt.tokens import Prompt, Span

_STEM = 5
"""A word that no passage has is looked for by so many of its first letters."""
_MOST_MENTIONS = 6
"""A word that stands more often than this singles nothing out."""
_MOST_WORDS = 128
_FACT_TOKENS, WHOLE_TOKENS = 56, 96
"""A name and its value are taken to stand within so many tokens, or anywhere in a passage so short."""
_PLACES = 3
"""How many facts are computed for a choice: those that the question names, and then their rivals."""
_MOST_NAMED, _MATCHED_TOKENS = 2, 16

_WORD = re.compile(WORD)


def _folded(text: str) -> str:
    """Each character keeps its place."""
    return text.replace("\u0130", "i").replace("_", " ").lower()


def _mentions(word: str, text: str, within: range, *, whole: bool) -> list[int]:
    """Where it stands as a word or, unless it must be `whole`, opens one. It stops after too many."""
    found, at = list[int](), within.start - 1
    while len(found) <= _MOST_MENTIONS and (at := text.find(word, at + 1, within.stop)) >= 0:
        opens = not at or not _WORD.fullmatch(text, at - 1, at + 1)
        if opens and not (whole and text[at + len(word) :] and _WORD.fullmatch(text, at, at + len(word) + 1)):
            found.append(at)
    return found


def _around(position: int, span: Span, spelled: Spelled) -> range:
    """The sentence with this token, and those after and before it as far as they fit in `_FACT_TOKENS`.

    A passage that is short, or that fills in a template, is taken whole.
    """
    passage = range(span.start, span.end)
    if span.chunk.company or span.length <= WHOLE_TOKENS:
        return passage
    near = range(max(passage.start, position - _FACT_TOKENS), min(passage.stop, position + _FACT_TOKENS))
    starts = [spelled.tokens(own).start for own in sentences(spelled.text, spelled.chars(near))]
    edges = [near.start, *starts[1:], near.stop]
    first = bisect(edges, position) - 1
    stop = max(edge for edge in edges if edge <= max(edges[first] + _FACT_TOKENS, edges[first + 1]))
    return range(min(edge for edge in edges if edge >= min(stop - _FACT_TOKENS, edges[first])), stop)


def named(prompt: Prompt, spelled: Spelled, question: Spelled) -> list[range]:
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
    for match in list(_WORD.finditer(_folded(question.text)))[-_MOST_WORDS:]:
        if (word := match[0]) in places:
            continue
        found = _mentions(word, text, extent, whole=True)
        if not found and len(word) >= _STEM and word.isalpha():
            found = _mentions(word[:_STEM], text, extent, whole=False)
        tokens = [spelled.tokens(range(at, at + 1)).start for at in found]
        places[word] = own = [at for at in tokens if at < span_at(at).end]
        if own and len(found) <= _MOST_MENTIONS:
            ids = [prompt.question[at] for at in question.tokens(range(*match.span()))]
            spread = len({bisect(starts, at) for at in own})
            weights[word] = sum(log(1 + token / 500) for token in ids) / spread
    chosen: list[range] = []
    for word in sorted(weights, key=weights.__getitem__, reverse=True):
        if len(chosen) < _MOST_NAMED and not any(at in own for own in chosen for at in places[word]):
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
    asked: Sequence[range], kin: Sequence[Span], prompt: Prompt, spelled: Spelled, most: int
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
