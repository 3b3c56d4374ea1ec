"""Finding the runs of tokens that two texts share."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcfuse.prompt.offsets import WORD

# Finding the runs of tokens that two texts share.

# A stored index depends on these three.
GRAM = 8
_WINDOW = 12
_WEIGHTS = np.full(GRAM, 0x9E3779B97F4A7C15, np.uint64).cumprod()

MIN_SHARED = 20
"""Fewer tokens in common are chance, or not worth a read. So long a run always shares a mark."""
_MAX_PLACES = 8
"""How many of the last places at which a gram stands are tried, so that repetition cannot make this slow."""


class Run(NamedTuple):
    length: int
    start: int
    """In the text that was searched."""
    first: int
    """In the other."""

    @property
    def end(self) -> int:
        return self.start + self.length

    def part(self, start: int, end: int) -> "Run":
        return Run(end - start, start, self.first + start - self.start)


class HashedTokens:
    """Tokens, with a hash for each gram: each run of `GRAM` of them."""

    def __init__(self, tokens: ArrayLike) -> None:
        self.tokens = np.asarray(tokens, np.int32)

    @property
    def grams(self) -> NDArray[np.uint64]:
        if len(self.tokens) < GRAM:
            return np.empty(0, np.uint64)
        return np.correlate(self.tokens.astype(np.uint64) + np.uint64(1), _WEIGHTS)

    @property
    def fingerprints(self) -> list[int]:
        """The least hash in each window of grams (winnowing). Texts that share a run share its marks."""
        if len(least := self.grams) < _WINDOW:
            return []
        for step in (1, 2, 4, _WINDOW - 8):  # Each widens the window by so much.
            least = np.minimum(least[:-step], least[step:])
        return sorted(set(least.tolist()))

    @cached_property
    def _sorted_grams(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        order = (grams := self.grams).argsort(kind="stable")
        return grams[order], order

    def runs(self, other: "HashedTokens") -> list[Run]:
        """Runs of `other` that stand in this text, each as long as it can be made.

        The work follows the length of `other`, however either text repeats itself.
        """
        grams, places = self._sorted_grams
        low, high = grams.searchsorted(wanted := other.grams), grams.searchsorted(wanted, "right")
        if (high - low == 1).all() and len(low):  # Mostly, all of it stands here once.
            start = int(places[low[0]])
            if np.array_equal(self.tokens[start : start + len(other.tokens)], other.tokens):
                return [Run(len(other.tokens), start, 0)]
        ats, backs = np.nonzero(np.arange(_MAX_PLACES) < (high - low)[:, None])
        # Each hit has a shift between the texts. Those with the rarest grams are tried first.
        shifts = places[high[ats] - 1 - backs] - ats
        order = np.lexsort((ats, shifts))
        ats, shifts = ats[order], shifts[order]
        if not len(ats):
            return []
        breaks = (shifts[1:] != shifts[:-1]) | (ats[1:] != ats[:-1] + 1)
        edges = np.concatenate([[True], breaks, [True]]).nonzero()[0]
        weights = np.add.reduceat(1 / (high - low)[ats], firsts := edges[:-1])
        seeds = np.array([ats[firsts], (ats + shifts)[firsts], edges[1:] - firsts + GRAM - 1]).T
        tried = np.argsort(-weights, kind="stable")[: 2 * _MAX_PLACES + len(other.tokens) // GRAM]
        runs: list[Run] = []
        ours, theirs = np.zeros(len(self.tokens), bool), np.zeros(len(other.tokens), bool)
        for at, place, length in seeds[tried].tolist():
            if not (ours[place : place + length].all() and theirs[at : at + length].all()):
                back = _alike(self.tokens[:place][::-1], other.tokens[:at][::-1])
                on = _alike(self.tokens[place:], other.tokens[at:])
                ours[place - back : place + on] = theirs[at - back : at + on] = True
                runs.append(Run(back + on, place - back, at - back))
        return runs


def _alike(ours: NDArray[np.int32], theirs: NDArray[np.int32]) -> int:
    """How many leading tokens are the same."""
    length = min(len(ours), len(theirs))
    differ = (ours[:length] != theirs[:length]).nonzero()[0]
    return int(differ[0]) if len(differ) else length


def stretches(mask: NDArray[np.bool_], least: int) -> list[range]:
    """Where `mask` holds for `least` places on end, or more."""
    padded = np.concatenate([[False], mask, [False]])
    edges = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2).tolist()
    return [range(start, end) for start, end in edges if end - start >= least]


def cover(runs: Iterable[Run], free: NDArray[np.bool_]) -> list[Run]:
    """Give the `free` positions to the longest runs first, and trim the others. In order of position."""
    free, taken = free.copy(), []
    for run in sorted(runs, key=lambda run: -run.length):
        for part in stretches((own := free[run.start : run.end]), GRAM):
            own[part.start : part.stop] = False
            taken.append(run.part(run.start + part.start, run.start + part.stop))
    return sorted(taken, key=lambda run: run.start)


# Telling a passage that was edited from one that was merely wrapped, trimmed or escaped.
#
# A token's cached KV holds something of all the text before it in its passage. After a change it would bring
# the old version into the answer, so it may be reused only if that text is the same, or has been cut off.

_ESCAPE = re.compile(
    r"\\{1,8}(?:u(d[89ab]\w\w)\\{1,8}u(d[c-f]\w\w)|u(\w{4})|([nrt\"'/]))?|\"\"+", re.IGNORECASE
)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_ATOM = re.compile(rf"{WORD}|\n[ \t]*|\S|\t")
"""A line's indentation goes with the break before it."""
_MARGIN = re.compile(r"(?<=\n)[ \t]*(?:>+ ?|\d+(?:\t|[:|] | \| ))")
"""What quoting or numbering puts before each line."""
_STOPS = frozenset(".!?\u3002\uff01\uff1f\u061f\u0964")
_BRACKETS = frozenset("]>")
_COLONS = frozenset(":\uff1a")
_OPENING = re.compile(r"""(?:>|\.\.\.|\u2026|[:\[,=({]["']|[-=*_#]{3})\Z""")
"""The last marks of a tag, an ellipsis, the start of a string, or a rule."""
_LONGEST_LABEL = 12
_LONGEST_LINE = 2000


def _unescaped(found: re.Match[str]) -> str:
    if found[4]:
        return _ESCAPED.get(found[4].lower(), found[4])
    try:
        return bytes.fromhex("".join(found.groups(""))).decode("utf-16-be") or found[0][0]
    except ValueError:
        return found[0]


def _plain(text: str) -> str:
    return html.unescape(_ESCAPE.sub(_unescaped, text))


def _is_word(atom: str) -> bool:
    return atom[0].isalnum()


def _is_break(atom: str) -> bool:
    return atom[0] == "\n"


def _said(atoms: Sequence[str]) -> list[str]:
    return [atom for atom in atoms if not _is_break(atom)]


def _width(line: str) -> int:
    return len(wide := line.expandtabs()) - len(wide.lstrip(" "))


def indentation(text: str, at: int) -> int:
    """Of the line that has this character, as far as that."""
    return _width(_plain(text[max(0, at - _LONGEST_LINE) : at]).rpartition("\n")[2])


def _indents(atoms: Sequence[str]) -> Iterator[int | None]:
    """For each that is no break, its indentation if it opens a line."""
    for before, atom in zip([" ", *atoms], atoms, strict=False):
        if not _is_break(atom):
            yield _width(before[1:]) if _is_break(before) else None


def _same(shown: Sequence[str], known: Sequence[str], shift: int) -> bool:
    """Lines may be broken or joined. But indentation says what belongs to what, in code and in lists."""
    return _said(shown) == _said(known) and all(
        theirs is None or (not theirs if ours is None else ours - theirs in (0, shift))
        for ours, theirs in zip(_indents(shown), _indents(known), strict=True)
    )


def says_the_same(shown: str, known: str, shift: int = 0) -> bool:
    """Whether two texts differ only in spaces, escapes and margins. All lines may be indented by `shift`."""
    plain, wanted = _plain(shown), _ATOM.findall(_plain(known))
    return any(_same(_ATOM.findall(text), wanted, shift) for text in (plain, _MARGIN.sub("", plain)))


def _shared_end(shown: list[str], known: list[str]) -> tuple[int, int]:
    """Where in each the first word stands of the end that they share."""
    ours, theirs = ([at for at, atom in enumerate(own) if not _is_break(atom)] for own in (shown, known))
    cut = len(shown), len(known)
    for a, b in zip(reversed(ours), reversed(theirs), strict=False):
        # A trim may fall within a word, and a wrapper may touch the first.
        is_cut = known[b].endswith(shown[a]) or (b == theirs[0] and shown[a].endswith(known[b]))
        if shown[a] != known[b] and not (is_cut and shown[a][-1].isalpha()):
            break
        cut = (a, b) if _is_word(shown[a]) else cut
        if shown[a] != known[b]:
            break
    return cut


def _marks(atoms: Sequence[str]) -> str:
    """Those that follow the last word, with the line breaks among them."""
    return "".join(atom[0] for atom in takewhile(lambda atom: not _is_word(atom), reversed(atoms)))[::-1]


def _last_line(atoms: Sequence[str]) -> list[str]:
    """That has anything."""
    return list(takewhile(lambda atom: not _is_break(atom), dropwhile(_is_break, reversed(atoms))))[::-1]


def _is_label(line: Sequence[str]) -> bool:
    """Such as "Context:", "Document 2" or "3."."""
    numbered = line[:-1] if line[-1] in ".)" else line
    is_short = len(numbered) <= (2 if numbered is line else 1)
    return line[-1] in _COLONS or (is_short and bool(numbered) and numbered[-1].isdigit())


def _begins_anew(before: Sequence[str], dropped: Sequence[str]) -> bool:
    """Whether a new text begins after `before`, which may otherwise stand in the place of what is `dropped`.

    An edit leaves the passage's own break behind the new words. A prompt parts passages by a stronger one.
    """
    ours, theirs, line = _marks(before), _marks(dropped), _last_line(before)
    is_number, was_number = (next(filter(_is_word, reversed(own))).isdigit() for own in (before, dropped))
    # A number in brackets is no part of a passage, even if one was learned with it.
    is_numbered = is_number and (not _BRACKETS.isdisjoint(ours) or (_is_label(line) and not was_number))
    if ours == theirs and not is_numbered:
        return False
    breaks, their_breaks, own_line = ours.count("\n"), theirs.count("\n"), ours.rpartition("\n")[2]
    is_bracketed = line[-1] == "]" and (own_line or line[0] == "[")
    if _OPENING.search(ours.replace("\n", "")) or is_bracketed or (breaks and own_line):
        return True
    if _is_label(line):
        states = not _STOPS.isdisjoint(dropped) or any(atom[0].isdigit() for atom in dropped)
        is_one_line = their_breaks and len(_last_line(dropped)) == len(_said(dropped))
        if not (breaks and is_one_line and states):
            return True
    if their_breaks or not _STOPS.isdisjoint(theirs):
        return breaks >= 2 > their_breaks
    return bool(breaks) or not _STOPS.isdisjoint(ours)


def starts_unchanged(shown: str, known: str) -> bool:
    """Given a prompt's text and a passage's start, which end alike: whether that start is whole or trimmed.

    Words that may have replaced its first ones make it neither.
    """
    ours, theirs = (
        _ATOM.findall(_MARGIN.sub("", _plain(shown))),
        _ATOM.findall(_MARGIN.sub("", _plain(known))),
    )
    a, b = _shared_end(ours, theirs)
    before, dropped = ours[:a], theirs[:b]
    shift = sum(sign * _width(_last_break(own)) for sign, own in ((1, before), (-1, dropped)))
    if not _same(theirs[b : b + 1] + ours[a + 1 :], theirs[b:], shift):
        return False
    if not any(map(_is_word, dropped)):  # What stands right before a number is its sign or its unit.
        is_signed = theirs[b:] and theirs[b][0].isdigit() and dropped and not _is_break(dropped[-1])
        return not is_signed or before[-1:] == dropped[-1:]
    if not any(map(_is_word, before)):
        return True
    near, gone = _said(before)[-len(dropped) - _LONGEST_LABEL :], _said(dropped)
    return (
        _begins_anew(before, dropped)
        and _phrases(near, 2).isdisjoint(_phrases(gone[:2], 2))
        and _phrases(near, 4).isdisjoint(_phrases(gone, 4))
    )


def _last_break(atoms: Sequence[str]) -> str:
    return next(filter(_is_break, reversed(atoms)), "\n")[1:]


def _phrases(atoms: Sequence[str], length: int) -> set[tuple[str, ...]]:
    return set(zip(*(atoms[at:] for at in range(length)), strict=False))
