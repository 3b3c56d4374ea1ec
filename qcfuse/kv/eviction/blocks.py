"""A sequence of tokens as a chain of blocks, each named by a hash of all the tokens up to its end."""

from bisect import bisect
from collections.abc import Sequence

from qcfuse.hashing import digest

BLOCK_TOKENS = 16

Roles = tuple[tuple[int, str], ...]
"""Ascending: a position, and the kind of the tokens from there on."""


def block_names(namespace: str, tokens: Sequence[int]) -> list[str]:
    """The last block may be a short one."""
    names = [namespace]
    for start in range(0, len(tokens), BLOCK_TOKENS):
        names.append(digest(names[-1], tokens[start : start + BLOCK_TOKENS]))
    return names[1:]


def block_kinds(roles: Roles, count: int) -> list[str]:
    """A block has the kind of its first token."""
    starts, kinds = [start for start, _ in roles], ["unknown", *(kind for _, kind in roles)]
    return [kinds[bisect(starts, index * BLOCK_TOKENS)] for index in range(count)]
