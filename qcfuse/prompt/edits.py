"""Telling a passage that was edited from one that was merely wrapped, trimmed or escaped.

A token's cached KV holds something of all the text before it in its passage. After a change it would bring
the old version into the answer, so it may be reused only if that text is the same, or has been cut off.
"""

import html
import re
from collections.abc import Sequence
from itertools import takewhile

from qcfuse.prompt.spelling import WORD

_ESCAPE = re.compile(r"\\{1,8}(?:u(d[89ab]\w\w)\\{1,8}u(d[c-f]\w\w)|u(\w{4})|([nrt]))", re.IGNORECASE)
_ATOM = re.compile(rf"{WORD}|\S|\n")
_UNSAID = frozenset("\\\"'\n")
"""Escaping and wrapping add and remove these."""
_CLOSES = frozenset("\n.!?:])>\"'|=*#-\u2026\u3002\uff01\uff1f\uff1a\u2014\u2022")
"""What a wrapper, or the passage before, may end with."""
_BRACKETS = frozenset("]>")
"""These close a number or a tag, which is no part of the passage even if it was learned with it."""
_STOPS, _WRAPS = frozenset(".!?\u3002\uff01\uff1f"), frozenset('\n]>"')
_MARGIN = re.compile(r"(?<=\n)[ \t]*(?:>+|\d+(?:\t|[:|] | \| ))")
"""What quoting or numbering puts before each line."""
_LONGEST_LABEL = 12


def _unescaped(found: re.Match[str]) -> str:
    try:
        return "\n" if found[4] else bytes.fromhex("".join(found.groups(""))).decode("utf-16-be")
    except ValueError:
        return found[0]


def _atoms(text: str) -> list[str]:
    return _ATOM.findall(html.unescape(_ESCAPE.sub(_unescaped, text)))


def _said(atoms: Sequence[str]) -> list[str]:
    return [atom for atom in atoms if atom not in _UNSAID]


def _is_word(atom: str) -> bool:
    return atom[0].isalnum()


def says_the_same(shown: str, known: str) -> bool:
    """Whether two texts differ only in spaces, escapes and margins."""
    wanted = _said(_atoms(known))
    return any(_said(_atoms(text)) == wanted for text in (shown, _MARGIN.sub("", shown)))


def _unshared(shown: list[str], known: list[str]) -> tuple[list[str], list[str]]:
    """Both, up to the first word of the end that they share."""
    ours, theirs = ([at for at, atom in enumerate(own) if atom not in _UNSAID] for own in (shown, known))
    cut = len(shown), len(known)
    for a, b in zip(reversed(ours), reversed(theirs), strict=False):
        # A trim may fall within a word, and a wrapper may touch the first.
        is_cut = known[b].endswith(shown[a]) or (b == theirs[0] and shown[a].endswith(known[b]))
        if shown[a] != known[b] and not (is_cut and shown[a][-1].isalpha()):
            break
        cut = (a, b) if _is_word(shown[a]) else cut
        if shown[a] != known[b]:
            break
    return shown[: cut[0]], known[: cut[1]]


def _marks(atoms: Sequence[str]) -> list[str]:
    """Those that follow the last word."""
    return list(takewhile(lambda atom: not _is_word(atom), reversed(atoms)))


def _is_number(atoms: Sequence[str]) -> bool:
    """Whether they end with a line such as "3.", which numbers a passage."""
    words = [atom for atom in takewhile(lambda atom: atom != "\n", reversed(atoms)) if _is_word(atom)]
    return len(words) <= 2 and words[0].isdigit()


def starts_unchanged(shown: str, known: str) -> bool:
    """Given a prompt's text and a passage's start, which end alike: whether that start is whole or trimmed.

    A first line that was replaced by quite another looks like a trim below other text, and passes.
    """
    before, dropped = _unshared(_atoms(shown), _atoms(known))
    ours, theirs = ([atom for atom in own if _is_word(atom)] for own in (before, dropped))
    if not ours or not theirs:
        return True
    if _CLOSES.isdisjoint(marks := _marks(before)):
        return False
    follows_a_sentence = _STOPS.intersection(marks) and _WRAPS.isdisjoint(marks) and not _is_number(before)
    if follows_a_sentence and _STOPS.intersection(_marks(dropped)):
        return False
    relabelled = marks == _marks(dropped) and ours[-1].isdigit() == theirs[-1].isdigit()
    if relabelled and len(theirs) <= _LONGEST_LABEL and _BRACKETS.isdisjoint(marks):
        return False
    near, gone = _said(before)[-len(dropped) - _LONGEST_LABEL :], _said(dropped)
    return _phrases(near, 2).isdisjoint(_phrases(gone[:2], 2)) and _phrases(near, 4).isdisjoint(
        _phrases(gone, 4)
    )


def _phrases(atoms: Sequence[str], length: int) -> set[tuple[str, ...]]:
    return set(zip(*(atoms[at:] for at in range(length)), strict=False))
