"""Parsing the layouts of public data sets into examples.

`from_record` reads one question. SQuAD, TAT-QA, MTRAG and QMSum first need converting to a record for each
question. Each has a converter below, which passes records of any other layout through unchanged.
"""

import ast
import json
import logging
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse.prompt.messages import as_sources, check_text
from qcfuse.types import Source

log = logging.getLogger(__name__)


HAN = r"[\u3400-\u9fff]"
_PASSAGE_FIELDS = ("passages", "ctxs", "context")
_CHAT_ERROR = "its `{}` holds other turns of a chat, which can be read only as OpenAI's `messages`"
_EARLIER_TURNS = {"history", "chat_history", "conversation_history", "previous_turns"}
_ALL_TURNS = {"messages", "conversation", "conversations", "dialog", "dialogue", "turns"}
_SUMMARIES = ("gov_report", "gov_report_e", "multi_news", "multi_news_e", "vcsum")
"""LongBench's data sets that ask for a summary, and so have no question."""
_SUMMARISE = ("Summarise the passages.", "请总结以上内容。")
_JSON_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
DISTRACTORS = 2
_DRAWS_PER_DISTRACTOR = 20

Records = Iterable[tuple[str, Any]]
_ROLES = {"user": "user", "agent": "assistant"}
_PASSAGE_WORDS = 300


def _join(sentences: Any) -> str:
    """Join sentences with one space. HotpotQA's bring leading spaces, and 2WikiMQA's do not."""
    if isinstance(sentences, str):
        return sentences
    return " ".join(check_text(sentence, "a sentence").strip() for sentence in sentences)


def _split(context: str) -> list[Any]:
    """Split a context at LongBench's "Passage 1:" headings, each with a title, or else by paragraph."""
    before, *marked = re.split(r"^Passage \d+:\n", context, flags=re.MULTILINE)
    if before.strip() or not marked:
        return [part.strip() for part in re.split(r"\n\s*\n", context) if part.strip()]
    parts = (part.strip().partition("\n") for part in marked)
    return [{"title": title, "text": text} if text else title for title, _, text in parts]


def _passages(record: Mapping[str, Any]) -> Any:
    if "paragraphs" in record:  # MuSiQue
        return [{"title": p["title"], "text": p["paragraph_text"]} for p in record["paragraphs"]]
    key = next((key for key in _PASSAGE_FIELDS if key in record), "passages")
    given = record[key]
    if isinstance(given, str):
        return _split(given)
    if isinstance(given, Mapping):  # HotpotQA and 2WikiMQA have columns on the Hub, and officially rows.
        given = zip(given["title"], given["sentences" if "sentences" in given else "content"], strict=True)
    return [
        {"title": row[0], "text": _join(row[1])} if isinstance(row, list | tuple) and len(row) == 2 else row
        for row in given or ()
    ]


def _supporting(record: Mapping[str, Any], passages: Sequence[Source], answers: Sequence[str]) -> set[int]:
    """The indices of the passages that the record marks as supporting, or else of those with an answer."""
    facts = record.get("supporting_facts") or ()
    titles = facts["title"] if isinstance(facts, Mapping) else [fact[0] for fact in facts if fact]
    marked = {index for index, passage in enumerate(passages) if passage.title in titles}
    marked |= {
        index
        for index, paragraph in enumerate(record.get("paragraphs", ()))
        if paragraph.get("is_supporting")
    }
    return marked or {index for index, passage in enumerate(passages) if holds_answer(passage, answers)}


def holds_answer(passage: Source, answers: Sequence[str]) -> bool:
    return any(answer.casefold() in passage.text.casefold() for answer in answers)


def _is_span(answers: Any) -> bool:
    """Whether answers are in SQuAD's form, with their text under a key beside their offset."""
    first = answers[0] if isinstance(answers, list) and answers else answers
    return isinstance(first, Mapping) and "text" in first


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping) and "text" in value:
        return _texts(value["text"])
    if isinstance(value, list):  # CacheBlend's 2WikiMQA nests them.
        return [text for item in value for text in _texts(item)]
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    if isinstance(value, int | float):
        return [str(value)]
    return [] if value is None else [text for text in [check_text(value, "an answer").strip()] if text]


def _as_json_schema(part: Any) -> Any:
    """Convert the type names in a BFCL function, which are Python's, to JSON Schema's."""
    if not isinstance(part, Mapping):
        return part
    kind = {"type": _JSON_SCHEMA_TYPES[part["type"]]} if str(part.get("type")) in _JSON_SCHEMA_TYPES else {}
    return {key: _as_json_schema(value) for key, value in part.items()} | kind


def _tool_call(record: Mapping[str, Any]) -> Example:
    """Read a BFCL record, which must include the `ground_truth` from BFCL's file of possible answers."""
    asked = record["question"]
    if not isinstance(asked, str) and len(asked) > 1:
        raise ValueError(_CHAT_ERROR.format("question"))
    turn = [{"content": asked}] if isinstance(asked, str) else [m for turn in asked[:1] for m in turn]
    question = "\n\n".join(check_text(message["content"], "the question") for message in turn)
    tools = tuple({"type": "function", "function": _as_json_schema(tool)} for tool in record["function"])
    calls = tuple(
        {name: dict(allowed) for name, allowed in dict(call).items()} for call in record["ground_truth"]
    )
    if not (question.strip() and tools and calls and all(calls)):
        raise ValueError("it needs a question, a function and a call")
    name, allowed = next(iter(calls[0].items()))
    arguments = {key: values[0] for key, values in allowed.items() if list(values) and values[0] != ""}
    gold = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return Example(question, [], (gold,), tools=tools, calls=calls)


def _holds_turns(name: str, value: Any) -> bool:
    """Whether a field holds other turns of a chat, going by its name or its roles. One message is no chat."""
    turns = value if isinstance(value, list) else [value] * 2 * bool(value)
    spoken = any(
        isinstance(turn, Mapping) and not turn.keys().isdisjoint({"role", "speaker"}) for turn in turns
    )
    if name in _EARLIER_TURNS:
        return bool(turns)
    return len(turns) > 1 and (
        name in _ALL_TURNS or (spoken and isinstance(value, list) and name not in _PASSAGE_FIELDS)
    )


def _without_history(record: Mapping[str, Any]) -> tuple[Mapping[str, Any], tuple[dict[str, str], ...]]:
    """Split OpenAI's messages, if the record has them, into a record of the last one and the history."""
    key = next((key for key in ("messages", "question") if isinstance(record.get(key), list)), None)
    if key is None or not record[key] or "function" in record:
        return record, ()
    *history, last = (
        {"role": message["role"], "content": check_text(message["content"], "a message's content")}
        for message in record[key]
    )
    if last["role"] != "user" or any(turn["role"] not in ("system", "user", "assistant") for turn in history):
        raise ValueError(
            f"its `{key}` must end with a user's, and have only the roles system, user and assistant"
        )
    if key == "messages" and record.get("question", last["content"]) != last["content"]:
        raise ValueError("its `question` is not the last of its `messages`")
    return {**record, "messages": [], "question": last["content"]}, tuple(history)


def from_record(record: Any) -> Example:
    """Read one question. A missing field raises `KeyError`, and a bad one `TypeError` or `ValueError`."""
    if not isinstance(record, Mapping):
        raise TypeError(f"it is a {type(record).__name__}, not an object")
    record, history = _without_history(record)
    if chat := next((name for name, value in record.items() if _holds_turns(name, value)), None):
        raise ValueError(_CHAT_ERROR.format(chat))
    if "function" in record and "ground_truth" in record:
        return _tool_call(record)
    question = record["input" if "input" in record and "question" not in record else "question"]
    if question == "" and record.get("dataset") in _SUMMARIES:
        question = _SUMMARISE[str(record.get("language", "en")) == "zh"]
    if not check_text(question, "the question").strip():
        raise ValueError("its question is empty")
    alone = _is_span(record.get("answers")) and isinstance(record.get("context"), str)
    given = [{"text": record["context"], "title": record.get("title")}] if alone else _passages(record)
    if not (passages := as_sources(given)):
        raise ValueError("it has no passages")
    answers = _texts([record.get(key) for key in ("answer", "answers", "golden_answers", "answer_aliases")])
    supporting = frozenset(_supporting(record, passages, answers))
    language = "zh" if re.search(HAN, question) else str(record.get("language", "en"))
    aliases = tuple(dict.fromkeys(answers))
    return Example(
        question, passages, aliases, supporting=supporting, alone=alone, language=language, history=history
    )


def _cell(text: str) -> Any:
    """Parse a cell that holds a list, as JSON or as pandas writes one. Other text is returned as it is."""
    if text.startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return parse(text)
    return text


def from_row(names: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    """A table's row as a record. Passages and answers may each have one column or several numbered ones."""
    record: dict[str, Any] = {}
    for name, cell in zip(names, [*cells, *[""] * len(names)], strict=False):
        key = name.lower()
        if numbered := re.fullmatch(r"(passage|answer)[ _]?\d+", key):
            record.setdefault(f"{numbered[1]}s", []).extend(filter(None, [cell]))
        else:
            record["passages" if key == "passage" else key] = cell if key == "question" else _cell(cell)
    return record


def _squad_questions(articles: Any) -> Iterator[tuple[str, Any]]:
    for number, article in enumerate(articles, 1):
        if "paragraphs" not in article:  # The Hub's rows, saved under "data".
            yield f"record {number}", article
            continue
        asked = ((paragraph, qa) for paragraph in article["paragraphs"] for qa in paragraph["qas"])
        for count, (paragraph, qa) in enumerate(asked, 1):
            passage = {"title": article.get("title"), "context": paragraph["context"]}
            yield f"article {number}, question {count}", passage | qa


def _unanswerable(record: Any) -> bool:
    """Whether SQuAD 2.0 marks the question as unanswerable, in its official layout or the Hub's."""
    if not isinstance(record, Mapping):
        return False
    answers = record.get("answers")
    return record.get("is_impossible") is True or (isinstance(answers, Mapping) and answers.get("text") == [])


def flatten_squad(origin: object, records: Records) -> list[tuple[str, Any]]:
    """Convert SQuAD's articles to a record for each question, leaving out the unanswerable ones."""
    flat: list[tuple[str, Any]] = []
    for place, record in records:
        if not isinstance(record, Mapping) or "data" not in record or "question" in record:
            flat.append((place, record))
            continue
        try:
            flat += _squad_questions(record["data"])
        except (KeyError, TypeError, AttributeError):
            raise DocumentError(
                f"{origin}, {place}: its `data` is not in SQuAD's layout, in which each article has "
                "`paragraphs`, and each of those a `context` and `qas`."
            ) from None
    kept = [(place, record) for place, record in flat if not _unanswerable(record)]
    if not kept:
        raise DocumentError(f"{origin} holds no question with an answer.")
    if left_out := len(flat) - len(kept):
        log.warning("%s: %d questions that are marked as unanswerable are left out.", origin, left_out)
    return kept


def with_distractors(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Give each question that has a lone passage `count` more, which lack the answer.

    A file of such questions is also shuffled, since its questions stand in the order of their articles.
    """
    pool = list({e.passages[0].text: e.passages[0] for e in examples if e.alone}.values())

    def surrounded(example: Example) -> Example:
        draw, (gold,) = random.Random(f"{seed} {example.question}"), example.passages
        drawn = draw.sample(pool, min(len(pool), count * _DRAWS_PER_DISTRACTOR))
        passages = [p for p in drawn if p.text != gold.text and not holds_answer(p, example.answers)][:count]
        passages.insert(place := draw.randint(0, len(passages)), gold)
        return replace(example, passages=passages, supporting=frozenset([place]))

    if pool and all(example.alone for example in examples):
        examples = random.Random(0).sample(examples, len(examples))
    if 0 < len(pool) <= count:
        log.warning("There are too few passages to give each question %d distractors.", count)
    return [surrounded(example) if example.alone else example for example in examples]


def _tatqa_questions(record: Mapping[str, Any]) -> Iterator[dict[str, Any] | None]:
    """Yield each question, or None for one that needs arithmetic, which says little about the cache."""
    table = "\n".join(f"| {' | '.join(row)} |" for row in record["table"]["table"])
    passages = [table, *(paragraph["text"] for paragraph in record["paragraphs"])]
    for qa in record["questions"]:
        is_span = qa["answer_type"] in ("span", "multi-span")
        answer = ", ".join(qa["answer"]) if is_span and isinstance(qa["answer"], list) else qa["answer"]
        yield {"question": qa["question"], "answer": answer, "passages": passages} if is_span else None


def flatten_tatqa(origin: object, records: Records) -> Records:
    """Convert TAT-QA's tables to a record for each question, shuffled so that a few cover many tables."""
    others, flat = [], []
    for place, record in records:
        if not isinstance(record, Mapping) or not {"table", "questions"} <= record.keys():
            others.append((place, record))
            continue
        try:
            flat += [(f"{place}, question {n}", qa) for n, qa in enumerate(_tatqa_questions(record), 1)]
        except (KeyError, TypeError):
            raise DocumentError(
                f"{origin}, {place}: it is not in TAT-QA's layout, which has a `table` with rows of text, "
                "`paragraphs` with `text`, and `questions` with an `answer` and its `answer_type`."
            ) from None
    kept = [(place, qa) for place, qa in flat if qa]
    if left_out := len(flat) - len(kept):
        log.warning("%s: %d questions that need arithmetic or counting are left out.", origin, left_out)
    return [*others, *random.Random(0).sample(kept, len(kept))]


def convert_mtrag(origin: object, records: Records) -> Records:
    """Convert MTRAG's records, each a turn of a chat with its history and passages, to OpenAI's messages."""
    kept, left_out = [], 0
    for place, record in records:
        if not isinstance(record, Mapping) or not {"input", "contexts", "targets"} <= record.keys():
            kept.append((place, record))
            continue
        try:
            messages = [
                {"role": _ROLES[turn["speaker"]], "content": turn["text"]} for turn in record["input"]
            ]
            answers = [target["text"] for target in record["targets"]]
        except (KeyError, TypeError):
            raise DocumentError(
                f"{origin}, {place}: it is not in MTRAG's layout, in which `input` and `targets` are lists "
                "of turns, each with a `text` and a `speaker` who is `user` or `agent`."
            ) from None
        if record["contexts"]:
            kept.append((place, {"messages": messages, "answers": answers, "passages": record["contexts"]}))
        else:
            left_out += 1
    if left_out:
        log.warning("%s: %d turns that have no passages are left out.", origin, left_out)
    return kept


def _meeting_passages(record: Mapping[str, Any]) -> Iterator[str]:
    """Split a meeting's transcript into passages of whole turns."""
    lines, words = [], 0
    for turn in record["meeting_transcripts"]:
        lines.append(f"{turn['speaker']}: {turn['content']}")
        if (words := words + len(lines[-1].split())) >= _PASSAGE_WORDS:
            yield "\n".join(lines)
            lines, words = [], 0
    if lines:
        yield "\n".join(lines)


def flatten_qmsum(origin: object, records: Records) -> Records:
    """Convert QMSum's meetings to a record for each query, shuffled so that a few cover many meetings."""
    others, flat = [], []
    for place, record in records:
        if not isinstance(record, Mapping) or "meeting_transcripts" not in record:
            others.append((place, record))
            continue
        try:
            passages = list(_meeting_passages(record))
            for number, qa in enumerate([*record["general_query_list"], *record["specific_query_list"]], 1):
                asked = {"question": qa["query"], "answer": qa["answer"], "passages": passages}
                flat.append((f"{place}, query {number}", asked))
        except (KeyError, TypeError):
            raise DocumentError(
                f"{origin}, {place}: it is not in QMSum's layout, which has `meeting_transcripts` with a "
                "`speaker` and `content`, and two lists of queries, each with a `query` and an `answer`."
            ) from None
    return [*others, *random.Random(0).sample(flat, len(flat))]
