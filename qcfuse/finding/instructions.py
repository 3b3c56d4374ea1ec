"""Telling instructions from passages by their wording, where their place in a prompt does not tell."""

import re
from collections.abc import Sequence

_OPENINGS = (
    "you(?:'re| are| must| should| will| have| may)|your (?:task|job|role|goal)|if you|never|always|do not"
    "|don't|please|only|avoid|make sure|be|keep|use|write|say|give|cite|quote|act|ask|end|think"
)
_WORDS = (
    r"answers?|respon(?:d|ses?)|repl(?:y|ies)|the (?:user|question|context)"
    r"|(?:be)?antworte\w*|du bist|r[ée]pon(?:ds|dez|dre|se)|responde|respuesta"
)
_TO_THE_MODEL = re.compile(
    rf"^\W*(?:\d+\W+)?(?:{_OPENINGS})\b|\b(?:{_WORDS})\b|回答|你是|ください|답변", re.IGNORECASE
)


def instructs(sentences: Sequence[str], *, surely: bool) -> bool:
    """Whether most of the text tells a model what to do or, unless `surely`, a good part of it."""
    telling = sum(len(sentence) for sentence in sentences if _TO_THE_MODEL.search(sentence))
    return telling > (0.6 if surely else 0.25) * sum(map(len, sentences))
