"""From messages and passages to token ids, through the model's own chat template."""

import json
import re
import uuid
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer

from qcfuse.errors import ModelError, RequestError
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.passages import owner_of, render
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.types import Passage

DEFAULT_SYSTEM = "Answer the question from the passages. Be brief."

# Changing any of these turns every primed entry of every store into a miss.
_OPENING_CHARACTERS = 32
_PRIMER_SYSTEM = "Answer the question from the passages. Be brief."
_PRIMER_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"
# Realistic passages matter: with two short definitions here, primed KV was little better than bare.
_PRIMER_PASSAGES = (
    Passage(
        "Aldermere is a market town and civil parish on the River Tane, about 14 miles (23 km) north of "
        "the county seat. It had a population of 8,412 at the 2011 census. The town grew around a wool "
        "market, and its railway station opened in 1863.",
        "Aldermere",
    ),
    Passage(
        "The Long Harvest is a 1974 drama film directed by Marten Oske and starring Lena Varro and Paul "
        "Edding. Based on the novel of the same name, it tells the story of two brothers who return to "
        "their family's farm. It was released on 9 March 1974 and received mixed reviews.",
        "The Long Harvest",
    ),
    Passage(
        "Irena Solvay (born 17 June 1958) is a former long-distance runner and coach. She won the "
        "national championship three times and retired in 1989. Her father was a schoolteacher, and she "
        "is married to the writer Tomas Brill.",
        "Irena Solvay",
    ),
)


def _without_leading_space(part: Any) -> Any:
    """A tokenizer's description, less the space that it would put before a text."""
    if isinstance(part, list):
        return [_without_leading_space(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: changes.get(key, _without_leading_space(value)) for key, value in part.items()}


def _place(turns: list[dict[str, Any]], text: str, encoded: Encoding) -> Iterator[tuple[int, str]]:
    """Take the leading turns that open in `text`, and give the token at which each does, with its role."""
    start, offsets = 0, [end for _, end in encoded.offsets]
    while turns:
        content = turns[0]["content"].strip()
        if (start := text.find(content[:_OPENING_CHARACTERS], start)) < 0:
            return
        yield bisect(offsets, start), turns.pop(0)["role"]
        start += len(content) if text.startswith(content, start) else 0


class PromptBuilder:
    """Safe to share between threads: no tokenizer changes after it is made."""

    def __init__(self, spec: ModelSpec) -> None:
        try:
            self._template = AutoTokenizer.from_pretrained(spec.folder)
            description = json.loads(self._template.backend_tokenizer.to_str())
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ModelError(f"Cannot load the tokenizer of model {spec.name!r}: {error}") from error
        if not self._template.chat_template:
            raise ModelError(f"Model {spec.name!r} has no chat template. Choose an instruction-tuned model.")
        description.update(truncation=None, padding=None)
        self.tokenizer = Tokenizer.from_str(json.dumps(description))

        # Pieces after the first continue a text: in the template's markup, or in text that stays text.
        for part in ("normalizer", "pre_tokenizer"):
            description[part] = _without_leading_space(description[part])
        self._markup = Tokenizer.from_str(json.dumps(description))
        added = description["added_tokens"]
        special = sorted((token["content"] for token in added if token["special"]), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        for token in added:  # Such as Qwen3's <think>, which is markup though not marked special.
            token["special"] |= token["content"] in str(self._template.chat_template)
        self._text = Tokenizer.from_str(json.dumps(description))
        self._text.encode_special_tokens = True

        ends = spec.generation.eos_token_id
        ends = self._template.eos_token_id if ends is None else ends
        self.end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        self.primer = lru_cache(16)(self._build_primer)

    def chunk(self, passage: Passage, tenant: str) -> Chunk:
        """A passage has the same tokens wherever it stands."""
        return Chunk(self.text_tokens(render(passage)), owner_of(passage, tenant))

    def text_tokens(self, text: str) -> tuple[int, ...]:
        """As within a prompt: with no space put before it, and no special token."""
        return self._encode(self._text, text)

    def spell(self, passage: Passage) -> list[str]:
        """The text of each of a passage's tokens. Where several share a character, the last has it."""
        text = render(passage)
        starts = [start for start, _ in self._text.encode(text, add_special_tokens=False).offsets]
        return [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]

    def build(
        self, messages: Sequence[Mapping[str, Any]], chunks: Sequence[Chunk], options: Mapping[str, Any]
    ) -> Prompt:
        """The chunks go at the start of the last message. With none, the prompt is the template's own."""
        marker = uuid.uuid4().hex

        def escape(text: str) -> str:
            return self._special.sub(lambda found: f"{marker}{found[0].encode().hex()}{marker}", text)

        turns = [{**message, "content": escape(message["content"])} for message in messages]
        if chunks:
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": DEFAULT_SYSTEM})
            turns[-1]["content"] = f"{marker}{marker}Question: {turns[-1]['content']}"
        try:
            text = self._template.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The model's chat template rejects these messages: {error}") from error

        # Markup alternates with marked text: an escaped special token, or nothing for the chunks' place.
        sides: list[tuple[int, ...]] = [()]
        roles = [(0, "system")]
        unplaced = [turn for turn in turns[: -1 if chunks else None] if turn["role"] != "system"]
        passages = sum(len(chunk.tokens) for chunk in chunks)
        for index, piece in enumerate(text.split(marker)):
            if index % 2 == 0:
                encoded = (self._markup if index else self.tokenizer).encode(piece, add_special_tokens=False)
                roles += [(len(sides[0]) + token, role) for token, role in _place(unplaced, piece, encoded)]
                sides[-1] += tuple(encoded.ids)
            elif piece:
                sides[-1] += self._encode(self._text, bytes.fromhex(piece).decode())
            else:
                roles += [(len(sides[0]), "passage"), (len(sides[0]) + passages, "user")]
                unplaced.clear()
                sides.append(())
        if len(sides) != (2 if chunks else 1):
            raise ModelError("The model's chat template does not show the last message exactly once.")
        roles.append((sum(map(len, sides)) + passages, "assistant"))
        return Prompt.around(sides[0] if chunks else (), chunks, sides[-1], tuple(roles))

    @property
    def undated(self) -> dict[str, str]:
        """Options of `build` with which a template that shows the date always shows the same one."""
        return {"chat_template": _PRIMER_DATE + self._template.get_chat_template()}

    def _build_primer(self, text: str | None) -> tuple[int, ...]:
        """What stands before a chunk in the primed encoding: the chat's header, and `text` or our passages.

        It depends on no request, and on no date.
        """
        prompt = self.build(
            [{"role": "system", "content": _PRIMER_SYSTEM}, {"role": "user", "content": "?"}],
            [self.chunk(passage, "") for passage in (_PRIMER_PASSAGES if text is None else [Passage(text)])],
            self.undated,
        )
        return prompt.tokens[: prompt.extent.stop]

    @staticmethod
    def _encode(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False).ids)
