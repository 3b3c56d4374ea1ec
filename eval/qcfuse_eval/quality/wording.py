"""How a question is put, so that the answer is free or short. It is the same for every method."""

import json
from collections.abc import Sequence
from typing import Any

from qcfuse.example import Example
from qcfuse.generation import Generation
from qcfuse.prompt.builder import DEFAULT_SYSTEM, PromptBuilder
from qcfuse.prompt.messages import Message
from qcfuse.prompt.passages import render
from qcfuse.types import Passage

_SHORT = {
    "en": ("Answer in a few words.", "The answer is "),
    "de": ("Antworte mit wenigen Worten auf Deutsch.", "Die Antwort ist "),
    "zh": ("请用几个字的中文回答。", "答案是"),
}
"""What follows the question, and how the reply is begun. Another language gets the English."""
_CLOSING = '"'
_CALL = 'Call one of these tools, as {"name": ..., "arguments": {...}}.'


class Wording:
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
        """Passages that are `pasted` stand in the user's message, as an application would put them."""
        instruction, opening = _SHORT.get(example.language, _SHORT["en"])
        asked, opened = example.question, example.opening
        if self._short and not opened:
            asked = f"{asked} {self._instruction or instruction}"
            opened = (self._opening or opening) + _CLOSING
        if pasted:
            asked = f"{''.join(f'[{n}] {render(p)}' for n, p in enumerate(pasted, 1))}Question: {asked}"
        begun = [{"role": "assistant", "content": opened}] * bool(opened)
        has_system = any(message["role"] == "system" for message in example.history)
        system = [{"role": "system", "content": self._system}] * (not has_system)
        return [*system, *example.history, {"role": "user", "content": asked}, *begun]

    def with_tools(self, question: str, tools: Sequence[Any]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the template's variables. If it shows no tools, the system prompt lists them."""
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
