"""How a question is put, so that the answer is free or short. It is the same for every method."""

from qcfuse.generation import Generation
from qcfuse.prompt.builder import DEFAULT_SYSTEM, PromptBuilder
from qcfuse.prompt.messages import Message

_INSTRUCTION = "Answer in a few words."
_OPENING = 'The answer is "'
_CLOSING = '"'


class Wording:
    def __init__(self, prompts: PromptBuilder, system: str | None, *, short: bool) -> None:
        self._tokenizer, self._short = prompts.tokenizer, short
        self._system = DEFAULT_SYSTEM if system is None else system
        vocabulary = prompts.tokenizer.get_vocab() if short else {}
        # Tokens, and not a stop string, so that the engine ends by itself and goes on to score.
        self.end_tokens = prompts.end_tokens | {n for spelled, n in vocabulary.items() if _CLOSING in spelled}

    def messages(self, question: str) -> list[Message]:
        asked = f"{question} {_INSTRUCTION}" if self._short else question
        opening = [{"role": "assistant", "content": _OPENING}] if self._short else []
        return [{"role": "system", "content": self._system}, {"role": "user", "content": asked}, *opening]

    def text(self, generation: Generation) -> str:
        """The answer, with whatever its last token holds before the closing quote."""
        answer = generation.finish()
        if not self._short:
            return answer.text
        before, closing, _ = self._tokenizer.decode(answer.token_ids[-1:]).partition(_CLOSING)
        return (answer.text + before * bool(closing)).strip()
