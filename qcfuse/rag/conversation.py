"""What a question is searched with. A follow-up such as "How do I fix it?" needs the turns before it."""

from collections.abc import Sequence

from qcfuse.prompt.messages import Message, question_of

_EXCHANGE_WEIGHTS = (0.5, 0.25)
"""From the latest exchange back. The question's is 1."""
_CHARACTERS_A_MESSAGE = 400


def weighted_texts(messages: Sequence[Message]) -> list[tuple[str, float]]:
    """The last user message, and then the starts of the exchanges before it."""
    asked = [place for place, message in enumerate(messages) if message["role"] == "user"][::-1]
    texts = [(question_of(messages), 1.0)]
    for end, start, weight in zip(asked, asked[1:], _EXCHANGE_WEIGHTS, strict=False):
        spoken = (m for m in messages[start:end] if m["role"] in ("user", "assistant"))
        said = ((message["content"] or "")[:_CHARACTERS_A_MESSAGE] for message in spoken)
        if text := "\n".join(said)[: 2 * _CHARACTERS_A_MESSAGE].strip():
            texts.append((text, weight))
    return texts
