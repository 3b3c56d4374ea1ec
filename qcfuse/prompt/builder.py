"""Turning messages and passages into a `Prompt`, through the model's chat template.

A special token in the caller's text, such as "<|im_end|>" in a passage, is tokenised as plain text.
"""

import json
import re
import uuid
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import dropwhile, pairwise, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import Tokenizer

from qcfuse.errors import ModelError, RequestError
from qcfuse.models.spec import ModelSpec, end_tokens, load_tokenizer
from qcfuse.prompt.detokenizer import THINKING, has_channels, thinking_state, thinking_tokens
from qcfuse.prompt.grammar import OutputFormat
from qcfuse.prompt.matching import GRAM, starts_unchanged
from qcfuse.prompt.messages import (
    Message,
    check_text,
    map_texts,
    passage_id_of,
    question_index,
    question_of,
    render_passage,
)
from qcfuse.prompt.offsets import OffsetDecoder
from qcfuse.prompt.similarity import TemplateMiner
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.prompt.tool_calls import ToolCallFormat, detect_call_format, shows_tools
from qcfuse.prompt.user_template import locate_chunks
from qcfuse.types import Passage
from qcfuse.utils.hashing import digest

DEFAULT_SYSTEM = "Answer the question from the passages. Be brief."
_OPENING_CHARACTERS = 32  # A message is located in the rendered prompt by this many of its first characters.

# Changing the primer's text turns every primed entry in every store into a cache miss.
_PRIMER_SYSTEM = "Answer the question from the passages. Be brief."
_PRIMER_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"
# The passages must be realistic: with two short definitions, primed KV was little better than unprimed.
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
    """Copy a part of a tokenizer's JSON description, without the step that puts a space before a text."""
    if isinstance(part, list):
        return [_without_leading_space(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: changes.get(key, _without_leading_space(value)) for key, value in part.items()}


class _Encoded(NamedTuple):
    """A rendered text with its tokens."""

    text: str
    tokens: tuple[int, ...]
    ends: list[int]  # The character offset at which each token ends.

    def roles(self, turns: Sequence[Message], shift: int = 0) -> Iterator[tuple[int, str]]:
        """Yield the position at which each message's content starts, plus `shift`, and its role."""
        start = 0
        for turn in (turn for turn in turns if turn["role"] != "system"):
            content = turn["content"].strip()
            if (start := self.text.find(content[:_OPENING_CHARACTERS], start)) < 0:
                return
            yield shift + bisect(self.ends, start), turn["role"]
            start += len(content) if self.text.startswith(content, start) else 0


def _marker() -> str:
    """A unique placeholder. It is all digits, so that a template's filters leave it unchanged."""
    return str(uuid.uuid4().int)


class PromptBuilder:
    """Tokenises passages and prompts for one model. It is thread-safe: no tokenizer changes once made."""

    def __init__(self, spec: ModelSpec) -> None:
        try:
            self._hf_tokenizer = load_tokenizer(spec.folder)
            description = json.loads(self._hf_tokenizer.backend_tokenizer.to_str())
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ModelError(f"Cannot load the tokenizer of model {spec.name!r}: {error}") from error
        if not self._hf_tokenizer.chat_template:
            raise ModelError(f"Model {spec.name!r} has no chat template. Choose an instruction-tuned model.")
        description.update(truncation=None, padding=None)
        self.tokenizer = Tokenizer.from_str(json.dumps(description))

        # A prompt is tokenised in pieces, and only the first may get a leading space. The later ones use
        # `_markup_tokenizer`, which recognises special tokens, or `_text_tokenizer`, which does not.
        for part in ("normalizer", "pre_tokenizer"):
            description[part] = _without_leading_space(description[part])
        self._markup_tokenizer = Tokenizer.from_str(json.dumps(description))
        added = description["added_tokens"]
        markup = f"{self._hf_tokenizer.chat_template}{THINKING}"
        for token in added:  # Such as Qwen3's <think>, which is markup though not marked special.
            token["special"] |= token["content"] in markup
        special = [token["content"] for token in added if token["special"] and token["content"].strip()]
        self._special_pattern = re.compile(
            "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        )
        self.markup_tokens = frozenset(token["id"] for token in added if token["content"] in special)
        self._special_ids = {token["content"]: token["id"] for token in added if token["content"] in special}
        self._text_tokenizer = Tokenizer.from_str(json.dumps(description))
        self._text_tokenizer.encode_special_tokens = True

        self.offset_decoder = OffsetDecoder(self.tokenizer, self.markup_tokens)
        self.templates = TemplateMiner(
            self.offset_decoder, self.tokenizer.get_vocab_size(with_added_tokens=False)
        )
        self.end_tokens = end_tokens(spec, self._hf_tokenizer)
        self._window = spec.context_window
        self.primer = lru_cache(16)(self._build_primer)

    def chunk(self, passage: Passage, tenant: str) -> Chunk:
        """Tokenise a passage by itself, so that it has the same tokens in every prompt."""
        return Chunk(self.text_tokens(render_passage(passage)), passage_id_of(passage, tenant))

    def chunks(self, passages: Sequence[Passage], tenant: str) -> list[Chunk]:
        """Like `chunk`, for many passages in parallel."""
        rows = self._text_tokenizer.encode_batch_fast(
            list(map(render_passage, passages)), add_special_tokens=False
        )
        return [
            Chunk(tuple(row.ids), passage_id_of(p, tenant)) for row, p in zip(rows, passages, strict=True)
        ]

    def text_tokens(self, text: str) -> tuple[int, ...]:
        """Tokenise text as in the middle of a prompt: with no leading space and no special tokens."""
        return tuple(self._text_tokenizer.encode(text, add_special_tokens=False).ids)

    def token_texts(self, passage: Passage) -> list[str]:
        """The text of each of a passage's tokens. A character that spans several goes to the last."""
        text = render_passage(passage)
        starts = [start for start, _ in self._text_tokenizer.encode(text, add_special_tokens=False).offsets]
        return [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]

    def build(
        self, messages: Sequence[Message], chunks: Sequence[Chunk], options: Mapping[str, Any]
    ) -> Prompt:
        """Render the chat with the chunks before the question. With no chunks, nothing is added to it."""
        if not chunks:
            (whole,) = self._render(messages, options)
            roles = ((0, "system"), *whole.roles(messages), (len(whole.tokens), "assistant"))
            return Prompt(whole.tokens, question=whole.tokens, roles=roles)
        turns, index, slot = list(messages), question_index(messages), _marker()
        turns[index] = {**turns[index], "content": f"{slot}Question: {question_of(messages)}"}
        system = [] if turns[0]["role"] == "system" else [{"role": "system", "content": DEFAULT_SYSTEM}]
        if len(sides := self._render([*system, *turns], options, slot)) != 2:
            raise ModelError("The model's chat template does not show the last message exactly once.")
        before, after = sides
        end = len(before.tokens) + sum(len(chunk.tokens) for chunk in chunks)
        roles = (
            *((0, "system"), *before.roles(turns[:index]), (len(before.tokens), "passage"), (end, "user")),
            *(*after.roles(turns[index + 1 :], end), (end + len(after.tokens), "assistant")),
        )
        return Prompt.from_chunks(before.tokens, chunks, after.tokens, roles)

    def build_from_template(
        self,
        messages: Sequence[Message],
        turn: str,
        passages: Sequence[Passage],
        chunks: Sequence[Chunk],
        options: Mapping[str, Any],
    ) -> Prompt:
        """Render the chat with `turn`, the output of a caller's template, and locate the chunks in it."""

        def unchanged(number: int, span: Span) -> bool:
            if passages[number].text.strip() in turn:
                return True
            shared = min(span.length, GRAM)
            known = self.offset_decoder(span.chunk.tokens[: span.first + shared]).text
            return starts_unchanged(whole.text[start : whole.ends[span.start + shared - 1]], known)

        turns, index, question = list(messages), question_index(messages), question_of(messages).strip()
        turns[index] = {**turns[index], "content": turn}
        (whole,) = self._render(turns, options)
        if (start := whole.text.rfind(turn := turn.strip())) < 0:
            raise ModelError("The model's chat template does not show the last message as it is.")
        turn_tokens = range(bisect(whole.ends, start), bisect(whole.ends, start + len(turn)))
        # A prompt that is too long will be refused, and is not worth a search.
        spans = (
            locate_chunks(chunks, whole.tokens[:-1], turn_tokens, unchanged)
            if len(whole.tokens) < self._window
            else ()
        )
        end = spans[-1].end if spans else 0
        probe_tokens = whole.tokens[end:]
        if spans and question not in whole.text[whole.ends[end - 1] :]:
            probe_tokens = self.text_tokens(f"{question}\n\n") + probe_tokens
        roles = {0: "system", **dict(whole.roles(turns)), len(whole.tokens): "assistant"}
        for span in spans:
            roles |= {span.start: "passage", span.end: "user"}
        return Prompt(whole.tokens, spans, probe_tokens, tuple(sorted(roles.items())))

    def build_raw(self, given: str | Sequence[int]) -> Prompt:
        """Tokenise a completion's prompt. The caller wrote its markup, so its special tokens stay special."""
        tokens = tuple(self.tokenizer.encode(given).ids if isinstance(given, str) else given)
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self.tokenizer.get_vocab_size():
            raise RequestError("The prompt is empty, or has a token id outside the model's vocabulary.")
        return Prompt(tokens, question=tokens, roles=((0, "user"), (len(tokens), "assistant")))

    def _render(self, turns: Sequence[Message], options: Mapping[str, Any], slot: str = "") -> list[_Encoded]:
        """Apply the chat template and tokenise the result, split at the placeholder `slot` if given."""
        # Mark each special token in the caller's text, for `_encode` to read as plain text. The token stays
        # in place, since some templates need to see it in order to drop earlier thinking.
        marker, variables = _marker(), dict(options)
        source, continued = variables.pop("chat_template", None), turns[-1]["role"] == "assistant"
        turns, variables = map_texts(
            [turns, variables], lambda text: self._special_pattern.sub(rf"{marker}\g<0>", text)
        )
        if any("tool_calls" in turn for turn in turns) and self.call_format:
            turns = self.call_format.shown(turns)  # After the marking, since its tags are real markup.
        try:
            text = self._hf_tokenizer.apply_chat_template(
                turns,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The model's chat template rejects these messages: {error!s:.200}") from error
        check_text(text, "The prompt")
        sides = text.split(slot) if slot else [text]
        return [self._encode(side, marker, opens=not index) for index, side in enumerate(sides)]

    def _encode(self, marked: str, marker: str, *, opens: bool) -> _Encoded:
        """Tokenise rendered text. Text with a marker is read as plain, up to the nearest real markup."""
        found = self._special_pattern.finditer(marked) if marker in marked else ()
        unmarked = [token.span() for token in found if not marked.endswith(marker, 0, token.start())]
        cuts = [0]
        for (_, start), (end, _) in pairwise([(0, 0), *unmarked, (len(marked), 0)]):
            if marker in marked[start:end]:
                cuts += [start, end]
        text, tokens, ends = "", list[int](), list[int]()
        for index, (start, end) in enumerate(pairwise([*cuts, len(marked)])):
            tokenizer = (
                self._text_tokenizer
                if index % 2
                else self.tokenizer
                if opens and not index
                else self._markup_tokenizer
            )
            piece = marked[start:end].replace(marker, "")
            encoded = tokenizer.encode(piece, add_special_tokens=False)
            tokens += encoded.ids
            ends += map(len(text).__add__, map(itemgetter(1), encoded.offsets))
            text += piece
        return _Encoded(text, tuple(tokens), ends)

    @cached_property
    def shows_tools(self) -> bool:
        return shows_tools(self._hf_tokenizer)

    @cached_property
    def call_format(self) -> ToolCallFormat | None:
        """How the model writes tool calls, or None if they cannot be parsed."""
        return (
            None if has_channels(self.tokenizer) else detect_call_format(self._hf_tokenizer, self.end_tokens)
        )

    def grammar(self, form: OutputFormat, prompt: Sequence[int] = ()) -> str | None:
        """The grammar that holds an answer to `form`, if any. A reasoning model may think freely first."""
        markup = self.call_format.markup if (form.tools or form.forbids_calls) and self.call_format else None
        marks = thinking_tokens(self.tokenizer)
        thought = (
            thinking_state(self.tokenizer, prompt)
            if marks[1] in str(self._hf_tokenizer.chat_template)
            else "none"
        )
        return form.grammar(markup, self._special_ids, thought, marks)

    @cached_property
    def vocabulary(self) -> str:
        """A hash of the vocabulary, which identifies what the token ids stand for."""
        return digest(json.dumps(self.tokenizer.get_vocab(), sort_keys=True))

    @cached_property
    def user_header(self) -> tuple[int, ...]:
        """The tokens that open every user message, starting at a markup token."""
        slot, earlier = _marker(), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        first, later = (
            self._render([*turns, {"role": "user", "content": slot}], {}, slot)[0] for turns in ([], earlier)
        )
        pairs = zip(reversed(first.tokens), reversed(later.tokens), strict=False)
        shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
        header = tuple(dropwhile(lambda token: token not in self.markup_tokens, shared))
        return header[:-1] if first.text.endswith(" ") else header  # A space joins the word after it.

    def opening(self, role: str, after: Sequence[str]) -> tuple[int, ...]:
        """The tokens that precede a `role` message after messages of the roles `after`. They may be empty."""
        slot = _marker()
        turns = [{"role": name, "content": "a", "tool_call_id": "a" * 9} for name in (*after, role)]
        turns[-2]["content"] = turns[-1]["content"] = slot
        turns += [{"role": "user", "content": "a"}] * (role != "tool")
        try:
            sides = self._render(turns, {}, slot)
        except RequestError:
            return ()
        return sides[1].tokens if len(sides) == 3 else ()

    @property
    def fixed_date_options(self) -> dict[str, str]:
        """Options for `build` that fix the date, for chat templates that show today's."""
        return {"chat_template": _PRIMER_DATE + self._hf_tokenizer.get_chat_template()}

    def _build_primer(self, text: str | None) -> tuple[int, ...]:
        """The fixed tokens that a chunk is encoded behind: a chat header, then `text` or our passages."""
        prompt = self.build(
            [{"role": "system", "content": _PRIMER_SYSTEM}, {"role": "user", "content": "?"}],
            [self.chunk(passage, "") for passage in (_PRIMER_PASSAGES if text is None else [Passage(text)])],
            self.fixed_date_options,  # The primer depends on no request, and so not on the date either.
        )
        return prompt.tokens[: prompt.extent.stop]
