"""The ratio at which a request is served. Nothing else raises one."""

from typing import Annotated, NamedTuple

from pydantic import Field

from qcfuse.fusion.selector import Selector
from qcfuse.models.profile import Profile

_SHORT_CONTEXT_TOKENS = 1200
"""The tokens that an answer rests on are hardly fewer in a context that is shorter than this."""


class Floors(NamedTuple):
    """What a ratio that the caller did not choose may not fall below."""

    uncorrected: Annotated[float, Field(ge=0, le=1)]
    """The least for KV that is not corrected."""
    tokens: float
    """With the correction, so many tokens are recomputed, unless that is a larger share than the first."""


def floors_of(profile: Profile, selector: Selector | None, highest: float) -> Floors:
    return Floors(min(profile.ratio, highest), profile.ratio_for(selector) * _SHORT_CONTEXT_TOKENS)


def served_ratio(asked: float, floors: Floors | None, cached_tokens: float, *, corrected: bool) -> float:
    if floors is None:
        return asked
    enough = floors.tokens / max(cached_tokens, 1) if corrected else 1
    return max(asked, min(enough, floors.uncorrected))
