"""Finding the runs of tokens that two texts share, and telling an edit from mere reformatting.

A token's cached KV depends on all the text before it in its passage. If the store has "The limit is 150
dollars" and a prompt has 450, the KV of "dollars" would bring the old number into the answer. So KV is reused
only where the text before it is the same (`same_but_for_formatting`) or was trimmed off (`starts_unchanged`).
"""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcfuse.prompt.offsets import WORD

# A stored index depends on these three.
GRAM = 8
_WINDOW = 12
_WEIGHTS = np.full(GRAM, 0x9E3779B97F4A7C15, np.uint64).cumprod()

MIN_SHARED = 20
"""A shorter shared run is chance, or not worth loading. A run this long always shares a fingerprint."""
_MAX_OCCURRENCES = 8  # Only a gram's last few occurrences are tried, so that repetitive text stays fast.

_ESCAPE = re.compile(
    r"\\{1,8}(?:u(d[89ab]\w\w)\\{1,8}u(d[c-f]\w\w)|u(\w{4})|([nrt\"'/]))?|\"\"+", re.IGNORECASE
)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_ATOM = re.compile(rf"{WORD}|\n[ \t]*|\S|\t")
"""Texts are compared in atoms: words, punctuation marks, tabs, and line breaks with their indentation."""
_MARGIN = re.compile(r"(?<=\n)[ \t]*(?:>+ ?|\d+(?:\t|[:|] | \| ))")
"""What quoting or line numbering puts before each line, such as "> " or "12: "."""
_STOPS = frozenset(".!?\u3002\uff01\uff1f\u061f\u0964")
_BRACKETS = frozenset("]>")
_COLONS = frozenset(":\uff1a")
_OPENING = re.compile(r"""(?:>|\.\.\.|\u2026|[:\[,=({]["']|[-=*_#]{3})\Z""")
"""Punctuation after which a new text starts: a tag's end, an ellipsis, a string's opening, or a rule."""
_MAX_LABEL_ATOMS = 12
_MAX_LINE_CHARACTERS = 2000


class Run(NamedTuple):
    """A run of consecutive tokens that two texts share."""

    length: int
    start: int  # Its position in the text that was searched, usually the prompt.
    first: int  # Its position in the other text, usually a passage.

    @property
    def end(self) -> int:
        return self.start + self.length

    def part(self, start: int, end: int) -> "Run":
        return Run(end - start, start, self.first + start - self.start)


class HashedTokens:
    """Token ids, with a hash for each gram (each run of `GRAM` tokens) to search them by."""

    def __init__(self, tokens: ArrayLike) -> None:
        self.tokens = np.asarray(tokens, np.int32)

    @property
    def grams(self) -> NDArray[np.uint64]:
        if len(self.tokens) < GRAM:
            return np.empty(0, np.uint64)
        return np.correlate(self.tokens.astype(np.uint64) + np.uint64(1), _WEIGHTS)

    @property
    def fingerprints(self) -> list[int]:
        """The minimum hash in each window of grams (winnowing). Texts that share a long run share one."""
        if len(minima := self.grams) < _WINDOW:
            return []
        for step in (1, 2, 4, _WINDOW - 8):  # Each step widens the window by that many grams.
            minima = np.minimum(minima[:-step], minima[step:])
        return sorted(set(minima.tolist()))

    @cached_property
    def _sorted_grams(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        order = (grams := self.grams).argsort(kind="stable")
        return grams[order], order

    def runs(self, other: "HashedTokens") -> list[Run]:
        """Find the runs of `other` that occur in this text, each extended as far as it matches.

        The work is proportional to the length of `other`, however much either text repeats itself.
        """
        grams, places = self._sorted_grams
        low, high = grams.searchsorted(wanted := other.grams), grams.searchsorted(wanted, "right")
        if (high - low == 1).all() and len(low):  # Fast path: all of it occurs here, once.
            start = int(places[low[0]])
            if np.array_equal(self.tokens[start : start + len(other.tokens)], other.tokens):
                return [Run(len(other.tokens), start, 0)]
        hits, backs = np.nonzero(np.arange(_MAX_OCCURRENCES) < (high - low)[:, None])
        # Consecutive hits with the same shift form a seed. Seeds with the rarest grams are tried first.
        shifts = places[high[hits] - 1 - backs] - hits
        order = np.lexsort((hits, shifts))
        hits, shifts = hits[order], shifts[order]
        if not len(hits):
            return []
        breaks = (shifts[1:] != shifts[:-1]) | (hits[1:] != hits[:-1] + 1)
        edges = np.concatenate([[True], breaks, [True]]).nonzero()[0]
        weights = np.add.reduceat(1 / (high - low)[hits], firsts := edges[:-1])
        seeds = np.array([hits[firsts], (hits + shifts)[firsts], edges[1:] - firsts + GRAM - 1]).T
        tried = np.argsort(-weights, kind="stable")[: 2 * _MAX_OCCURRENCES + len(other.tokens) // GRAM]
        runs: list[Run] = []
        covered, other_covered = np.zeros(len(self.tokens), bool), np.zeros(len(other.tokens), bool)
        for first, pos, length in seeds[tried].tolist():
            if not (covered[pos : pos + length].all() and other_covered[first : first + length].all()):
                back = _common_prefix_length(self.tokens[:pos][::-1], other.tokens[:first][::-1])
                ahead = _common_prefix_length(self.tokens[pos:], other.tokens[first:])
                covered[pos - back : pos + ahead] = other_covered[first - back : first + ahead] = True
                runs.append(Run(back + ahead, pos - back, first - back))
        return runs


def _common_prefix_length(left: NDArray[np.int32], right: NDArray[np.int32]) -> int:
    length = min(len(left), len(right))
    differ = (left[:length] != right[:length]).nonzero()[0]
    return int(differ[0]) if len(differ) else length


def true_ranges(mask: NDArray[np.bool_], min_length: int) -> list[range]:
    """The ranges over which `mask` is true for at least `min_length` consecutive positions."""
    padded = np.concatenate([[False], mask, [False]])
    edges = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2).tolist()
    return [range(start, end) for start, end in edges if end - start >= min_length]


def cover(runs: Iterable[Run], free: NDArray[np.bool_]) -> list[Run]:
    """Share out the `free` positions among runs, longest first, trimming the rest. Sorted by position."""
    free, taken = free.copy(), []
    for run in sorted(runs, key=lambda run: -run.length):
        for part in true_ranges((window := free[run.start : run.end]), GRAM):
            window[part.start : part.stop] = False
            taken.append(run.part(run.start + part.start, run.start + part.stop))
    return sorted(taken, key=lambda run: run.start)


def _decode_escape(found: re.Match[str]) -> str:
    if found[4]:
        return _ESCAPED.get(found[4].lower(), found[4])
    try:
        return bytes.fromhex("".join(found.groups(""))).decode("utf-16-be") or found[0][0]
    except ValueError:
        return found[0]


def _unescape(text: str) -> str:
    return html.unescape(_ESCAPE.sub(_decode_escape, text))


def _is_word(atom: str) -> bool:
    return atom[0].isalnum()


def _is_break(atom: str) -> bool:
    return atom[0] == "\n"


def _without_breaks(atoms: Sequence[str]) -> list[str]:
    return [atom for atom in atoms if not _is_break(atom)]


def _indent_width(line: str) -> int:
    return len(wide := line.expandtabs()) - len(wide.lstrip(" "))


def indentation(text: str, at: int) -> int:
    """The indentation of the line that contains the character offset `at`, counted up to that offset."""
    return _indent_width(_unescape(text[max(0, at - _MAX_LINE_CHARACTERS) : at]).rpartition("\n")[2])


def _indents(atoms: Sequence[str]) -> Iterator[int | None]:
    """For each atom that is not a line break: its indentation if it starts a line, or else None."""
    for before, atom in zip([" ", *atoms], atoms, strict=False):
        if not _is_break(atom):
            yield _indent_width(before[1:]) if _is_break(before) else None


def _same_atoms(shown: Sequence[str], known: Sequence[str], shift: int) -> bool:
    """Compare atoms, allowing lines to be broken or joined. Indentation counts, as in code and lists."""
    return _without_breaks(shown) == _without_breaks(known) and all(
        wanted is None or (not wanted if got is None else got - wanted in (0, shift))
        for got, wanted in zip(_indents(shown), _indents(known), strict=True)
    )


def same_but_for_formatting(shown: str, known: str, shift: int = 0) -> bool:
    """Whether a prompt's text (`shown`) differs from a passage's (`known`) only in its formatting.

    "R&amp;D costs" says the same as "R&D  costs": spaces, escapes and margins are ignored. Indentation must
    match, except that all lines may be indented by a further `shift`.
    """
    plain, wanted = _unescape(shown), _ATOM.findall(_unescape(known))
    return any(_same_atoms(_ATOM.findall(text), wanted, shift) for text in (plain, _MARGIN.sub("", plain)))


def _shared_end(shown: list[str], known: list[str]) -> tuple[int, int]:
    """The index in each list of the first word of their common suffix."""
    in_shown, in_known = (
        [i for i, atom in enumerate(side) if not _is_break(atom)] for side in (shown, known)
    )
    cut = len(shown), len(known)
    for a, b in zip(reversed(in_shown), reversed(in_known), strict=False):
        # A trim may fall within a word, and surrounding text may be joined to the passage's first word.
        is_cut = known[b].endswith(shown[a]) or (b == in_known[0] and shown[a].endswith(known[b]))
        if shown[a] != known[b] and not (is_cut and shown[a][-1].isalpha()):
            break
        cut = (a, b) if _is_word(shown[a]) else cut
        if shown[a] != known[b]:
            break
    return cut


def _trailing_marks(atoms: Sequence[str]) -> str:
    """The punctuation and line breaks that follow the last word."""
    return "".join(atom[0] for atom in takewhile(lambda atom: not _is_word(atom), reversed(atoms)))[::-1]


def _last_line(atoms: Sequence[str]) -> list[str]:
    """The atoms of the last line that is not empty."""
    return list(takewhile(lambda atom: not _is_break(atom), dropwhile(_is_break, reversed(atoms))))[::-1]


def _is_label(line: Sequence[str]) -> bool:
    """Whether a line is a label, such as "Context:", "Document 2" or "3."."""
    numbered = line[:-1] if line[-1] in ".)" else line
    is_short = len(numbered) <= (2 if numbered is line else 1)
    return line[-1] in _COLONS or (is_short and bool(numbered) and numbered[-1].isdigit())


def _begins_anew(before: Sequence[str], dropped: Sequence[str]) -> bool:
    """Whether a passage clearly starts after the prompt's text `before`, having lost its `dropped` atoms.

    Otherwise `before` may have replaced them. An edit keeps the passage's original break after the new words,
    whereas a prompt separates passages by a stronger one: a tag, a label, a number or a blank line.
    """
    marks, old_marks, line = _trailing_marks(before), _trailing_marks(dropped), _last_line(before)
    is_number, was_number = (next(filter(_is_word, reversed(side))).isdigit() for side in (before, dropped))
    # A number in brackets is no part of a passage, even if one was learned with it.
    is_numbered = is_number and (not _BRACKETS.isdisjoint(marks) or (_is_label(line) and not was_number))
    if marks == old_marks and not is_numbered:
        return False
    breaks, old_breaks, on_line = marks.count("\n"), old_marks.count("\n"), marks.rpartition("\n")[2]
    is_bracketed = line[-1] == "]" and (on_line or line[0] == "[")
    if _OPENING.search(marks.replace("\n", "")) or is_bracketed or (breaks and on_line):
        return True
    if _is_label(line):
        is_statement = not _STOPS.isdisjoint(dropped) or any(atom[0].isdigit() for atom in dropped)
        is_one_line = old_breaks and len(_last_line(dropped)) == len(_without_breaks(dropped))
        if not (breaks and is_one_line and is_statement):
            return True
    if old_breaks or not _STOPS.isdisjoint(old_marks):
        return breaks >= 2 > old_breaks
    return bool(breaks) or not _STOPS.isdisjoint(marks)


def starts_unchanged(shown: str, known: str) -> bool:
    """Whether a passage's start is intact or merely trimmed in a prompt, rather than edited.

    `shown` is the prompt's text and `known` the passage's start, and both end in the same words. For "Staff
    may spend up to 150", it is true of "<doc>spend up to 150" and false of "Guests may spend up to 150".
    """
    prompt = _ATOM.findall(_MARGIN.sub("", _unescape(shown)))
    passage = _ATOM.findall(_MARGIN.sub("", _unescape(known)))
    a, b = _shared_end(prompt, passage)
    before, dropped = prompt[:a], passage[:b]
    shift = sum(sign * _indent_width(_last_indent(side)) for sign, side in ((1, before), (-1, dropped)))
    if not _same_atoms(passage[b : b + 1] + prompt[a + 1 :], passage[b:], shift):
        return False
    if not any(map(_is_word, dropped)):  # What stands right before a number is its sign or its unit.
        is_signed = passage[b:] and passage[b][0].isdigit() and dropped and not _is_break(dropped[-1])
        return not is_signed or before[-1:] == dropped[-1:]
    if not any(map(_is_word, before)):
        return True
    near, gone = _without_breaks(before)[-len(dropped) - _MAX_LABEL_ATOMS :], _without_breaks(dropped)
    return (
        _begins_anew(before, dropped)
        and _phrases(near, 2).isdisjoint(_phrases(gone[:2], 2))
        and _phrases(near, 4).isdisjoint(_phrases(gone, 4))
    )


def _last_indent(atoms: Sequence[str]) -> str:
    return next(filter(_is_break, reversed(atoms)), "\n")[1:]


def _phrases(atoms: Sequence[str], length: int) -> set[tuple[str, ...]]:
    return set(zip(*(atoms[i:] for i in range(length)), strict=False))
