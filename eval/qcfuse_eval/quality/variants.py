"""What an evaluation compares: fusion methods at their ratios, full prefill, and two controls."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from qcfuse.correction.profile import Profile
from qcfuse.example import Example
from qcfuse.fusion.selector import Selector
from qcfuse.methods.registry import resolve_method
from qcfuse.request import Ratio
from qcfuse.types import Source


@dataclass(frozen=True)
class Variant:
    name: str
    selector: Selector | None
    """None is an ordinary prefill."""
    ratio: float
    by_default: bool = False
    """The ratio is not asked for, so that the engine may raise it as it would a user's."""

    def passages(self, example: Example) -> list[Source]:
        """The ones that it is shown."""
        passages = [] if self == NO_CONTEXT else list(example.passages)
        draw = random.Random(example.question)
        while self == SHUFFLED and passages == example.passages and any(p != passages[0] for p in passages):
            draw.shuffle(passages)
        return passages


FULL = Variant("full", None, 1.0)
SHUFFLED = Variant("shuffled", None, 1.0)
"""Shows how much the model differs from itself."""
NO_CONTEXT = Variant("no-context", None, 0.0)
"""Shows what the model knows anyway."""
CONTROLS = {control.name: control for control in (SHUFFLED, NO_CONTEXT)}


def variants(
    profile: Profile, methods: Sequence[tuple[str, float | None]], unregistered: Sequence[Selector] = ()
) -> list[Variant]:
    """The distinct ones among (name, ratio) pairs, with the controls last. None is the profile's ratio."""
    found, by_name = {}, {selector.name: selector for selector in unregistered}
    for name, ratio in methods:
        if name not in CONTROLS and (selector := resolve_method(by_name.get(name, name))) is not None:
            share = Ratio.of(profile, selector, ratio).share
            by_default = ratio is None and (selector.cautious or 0 < share < profile.ratio)
            if (
                (name, None) in methods
                and ratio == Ratio.of(profile, selector, None).share
                and selector.cautious
            ):
                name = f"{name}@{ratio:g}"
            found[name, share] = Variant(name, selector, share, by_default)
    return [*found.values(), *(control for name, control in CONTROLS.items() if name in dict(methods))]
