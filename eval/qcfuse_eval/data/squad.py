"""One-hop questions in SQuAD's layouts, which give each question one passage and no distractor."""

import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse_eval.data.layouts import holds_answer

log = logging.getLogger(__name__)

DISTRACTORS = 2
_DRAWS_A_DISTRACTOR = 20

Records = Iterable[tuple[str, Any]]


def _questions(articles: Any) -> Iterator[tuple[str, Any]]:
    for number, article in enumerate(articles, 1):
        if "paragraphs" not in article:  # The Hub's rows, saved under "data".
            yield f"record {number}", article
            continue
        asked = ((paragraph, own) for paragraph in article["paragraphs"] for own in paragraph["qas"])
        for count, (paragraph, own) in enumerate(asked, 1):
            passage = {"title": article.get("title"), "context": paragraph["context"]}
            yield f"article {number}, question {count}", passage | own


def _unanswerable(record: Any) -> bool:
    """As SQuAD 2.0 marks it, officially or on the Hub."""
    if not isinstance(record, Mapping):
        return False
    answers = record.get("answers")
    return record.get("is_impossible") is True or (isinstance(answers, Mapping) and answers.get("text") == [])


def flatten(origin: object, records: Records) -> list[tuple[str, Any]]:
    """A record for each question that has an answer. Those in other layouts stay as they are."""
    flat: list[tuple[str, Any]] = []
    for place, record in records:
        if not isinstance(record, Mapping) or "data" not in record or "question" in record:
            flat.append((place, record))
            continue
        try:
            flat += _questions(record["data"])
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
    """Each lone passage among `count` others that lack the answer.

    A file of such questions is also shuffled, since its questions stand in the order of their articles.
    """
    pool = list({e.passages[0].text: e.passages[0] for e in examples if e.alone}.values())

    def surrounded(example: Example) -> Example:
        draw, (own,) = random.Random(f"{seed} {example.question}"), example.passages
        drawn = draw.sample(pool, min(len(pool), count * _DRAWS_A_DISTRACTOR))
        passages = [p for p in drawn if p.text != own.text and not holds_answer(p, example.answers)][:count]
        passages.insert(place := draw.randint(0, len(passages)), own)
        return replace(example, passages=passages, supporting=frozenset([place]))

    if pool and all(example.alone for example in examples):
        examples = random.Random(0).sample(examples, len(examples))
    if 0 < len(pool) <= count:
        log.warning("There are too few passages to give each question %d distractors.", count)
    return [surrounded(example) if example.alone else example for example in examples]
