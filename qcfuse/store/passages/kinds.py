"""Sorting the passages of a tenant and salt into kinds as they arrive. The work for each is bounded."""

from collections import Counter
from collections.abc import Sequence

from qcfuse.prompt.templates import Templates, Tokens
from qcfuse.store.passages.rows import Known, Rows

_PASSAGES_A_HASH = 16
_MOST_COMPARED = 12
_LEAST_VOTES = 2


def _tokens(rows: Rows, number: bytes) -> Tokens:
    return tuple(rows.get(number).text.tokens.tolist())


def _neighbours(rows: Rows, number: bytes) -> list[bytes]:
    """The most alike first."""
    votes = Counter(rows.sharing_a_hash(number, _PASSAGES_A_HASH))
    del votes[number]
    return [other for other, count in votes.most_common(_MOST_COMPARED) if count >= _LEAST_VOTES]


def sort_into_kinds(rows: Rows, numbers: Sequence[bytes], templates: Templates) -> list[Known]:
    """Returns the earlier passages that gain a kind along with these. A passage that has one keeps it."""
    gained: list[bytes] = []
    for number in numbers:
        rows.set_sketch(number, templates.sketch(_tokens(rows, number)))
    for number in numbers:
        if rows.kind_of(number) or not (near := _neighbours(rows, number)):
            continue
        tokens, kinds = _tokens(rows, number), {other: rows.kind_of(other) for other in near}
        fitting = (kind for kind in kinds.values() if kind and templates.fits(kind.template, tokens))
        if kind := next(fitting, None) or templates.kind_of(tokens, (_tokens(rows, n) for n in near)):
            for other in (number, *(other for other in near if not kinds[other])):
                if templates.fits(kind.template, _tokens(rows, other)):
                    rows.set_kind(other, kind)
                    gained.append(other)
    return [rows.get(number) for number in gained if number not in numbers]
