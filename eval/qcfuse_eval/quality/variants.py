"""What an evaluation compares (methods at their ratios, full prefill, two controls), and how it asks."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qcfuse.example import Example
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.registry import resolve_method
from qcfuse.generation import Generation
from qcfuse.model_profile import ModelProfile
from qcfuse.prompt.builder import DEFAULT_SYSTEM, PromptBuilder
from qcfuse.prompt.messages import Message, render_passage
from qcfuse.request import Ratio
from qcfuse.types import Passage, Source

_SHORT = {
    "en": ("Answer in a few words.", "The answer is "),
    "de": ("Antworte mit wenigen Worten auf Deutsch.", "Die Antwort ist "),
    "zh": ("请用几个字的中文回答。", "答案是"),
}
"""What follows the question, and how the reply is begun. Another language gets the English."""
_CLOSING = '"'
_CALL = 'Call one of these tools, as {"name": ..., "arguments": {...}}.'


@dataclass(frozen=True)
class Variant:
    """One thing to compare: a method at a ratio, a full prefill or a control."""

    name: str
    selector: Selector | None
    """None stands for a full prefill."""
    ratio: float
    by_default: bool = False
    """Whether the request leaves the ratio out, so that the engine may raise it as it would a user's."""

    def passages(self, example: Example) -> list[Source]:
        """The passages that this variant is shown. The controls get none, or get them shuffled."""
        passages = [] if self == NO_CONTEXT else list(example.passages)
        draw = random.Random(example.question)
        while self == SHUFFLED and passages == example.passages and any(p != passages[0] for p in passages):
            draw.shuffle(passages)
        return passages


FULL = Variant("full", None, 1.0)
SHUFFLED = Variant("shuffled", None, 1.0)
"""This control shows how much the model differs from itself when the passages change order."""
NO_CONTEXT = Variant("no-context", None, 0.0)
"""This control shows what the model knows without the passages."""
CONTROLS = {control.name: control for control in (SHUFFLED, NO_CONTEXT)}


def variants(
    profile: ModelProfile, methods: Sequence[tuple[str, float | None]], unregistered: Sequence[Selector] = ()
) -> list[Variant]:
    """Turn (name, ratio) pairs into distinct variants, controls last. None is the profile's ratio."""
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


class QuestionFormatter:
    """Words the messages of a question, for a free or a short answer. It is the same for every method."""

    def __init__(
        self,
        prompts: PromptBuilder,
        system: str | None,
        *,
        short: bool,
        instruction: str | None = None,
        opening: str | None = None,
    ) -> None:
        self._prompts, self._tokenizer, self._short = prompts, prompts.tokenizer, short
        self._instruction, self._opening = instruction, opening
        self._system = DEFAULT_SYSTEM if system is None else system
        vocabulary = prompts.tokenizer.get_vocab() if short else {}
        # Tokens, and not a stop string, so that the engine ends by itself and goes on to score.
        self.end_tokens = prompts.end_tokens | {n for spelled, n in vocabulary.items() if _CLOSING in spelled}

    def messages(self, example: Example, pasted: Sequence[Passage] = ()) -> list[Message]:
        """The messages that ask a question. `pasted` passages go in the user's, as an application's would."""
        instruction, opening = _SHORT.get(example.language, _SHORT["en"])
        asked, opened = example.question, example.opening
        if self._short and not opened:
            asked = f"{asked} {self._instruction or instruction}"
            opened = (self._opening or opening) + _CLOSING
        if pasted:
            asked = (
                f"{''.join(f'[{n}] {render_passage(p)}' for n, p in enumerate(pasted, 1))}Question: {asked}"
            )
        begun = [{"role": "assistant", "content": opened}] * bool(opened)
        has_system = any(message["role"] == "system" for message in example.history)
        system = [{"role": "system", "content": self._system}] * (not has_system)
        return [*system, *example.history, {"role": "user", "content": asked}, *begun]

    def with_tools(self, question: str, tools: Sequence[Any]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and template variables. If the template omits tools, the system prompt lists them."""
        asked, variables = [{"role": "user", "content": question}], {"tools": list(tools)}
        if self._prompts.build(asked, (), variables).tokens != self._prompts.build(asked, (), {}).tokens:
            return asked, variables
        return [{"role": "system", "content": "\n".join([_CALL, *map(json.dumps, tools)])}, *asked], {}

    def text(self, generation: Generation) -> str:
        """The answer, with whatever its last token holds before the closing quote."""
        answer = generation.finish()
        if not self._short or generation.request.sampling.end_tokens == self._prompts.end_tokens:
            return answer.text
        before, closing, _ = self._tokenizer.decode(answer.token_ids[-1:]).partition(_CLOSING)
        return (answer.text + before * bool(closing)).strip()
