"""How good an answer is, and how sure a mean is."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unicodedata import category

import numpy as np
from numpy.typing import NDArray
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from torch import Tensor

from qcfuse.example import Example
from qcfuse_eval.data.layouts import HAN
from qcfuse_eval.quality.calls import calls_rightly

_ROUGE = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
_BY_SPACES = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=str.split))
_ARTICLES = {
    "en": "a|an|the",
    "de": "ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des",
    "es": "un|una|unos|unas|el|la|los|las",
}
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = ("yes", "no", "noanswer")
_NUMBER, _LIST_MARK = re.compile(r"(?<!\w)\d+(?:[.,]\d+)*"), re.compile(r"^\s*\d+[.)] ", re.MULTILINE)
_INNER_WORD = re.compile(r"(?<=[\w,;] )\w+")
_RESAMPLES = 10_000
_TAIL = 0.025
LEAST_QUESTIONS = 20
"""Resampling fewer gives an interval that is far too narrow."""
_LEAST_KL = 1e-4
"""Below this, rounding would sway a geometric mean."""


def normalise(text: str, language: str = "en") -> str:
    """As the official scripts do: lower case, with no punctuation, articles or extra spaces.

    Beyond English it follows MLQA's, in which each Chinese character is a word.
    """
    text = text.lower().translate(_NO_PUNCTUATION)
    if language != "en":
        text = re.sub(HAN, r" \g<0> ", "".join(c for c in text if not category(c).startswith("P")))
    if language in _ARTICLES:
        text = re.sub(rf"\b({_ARTICLES[language]})\b", " ", text)
    return " ".join(text.split())


def _holds(text: str, value: str) -> bool:
    """As a whole, so that 150 is not found in 1500 or in 150.5."""
    return bool(re.search(rf"(?<![0-9a-z])(?<!\d[.,]){re.escape(value.lower())}(?![.,]?\d)", text.lower()))


def _f1(answer: str, gold: str) -> float:
    """Of normalised texts. HotpotQA and 2WikiMQA give no partial credit around a yes or a no."""
    if answer != gold and (answer in _ALL_OR_NOTHING or gold in _ALL_OR_NOTHING):
        return 0.0
    ours, theirs = answer.split(), gold.split()
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def grade(text: str, example: Example) -> dict[str, float]:
    """Each from 0 to 1, against whichever alias suits it best. `score` is the task's own measure."""
    if example.calls:
        right = float(calls_rightly(text, example.calls))
        return dict.fromkeys(("f1", "exact_match", "rouge_l", "found", "score"), right) | {"stale": 0.0}
    answer, *golds = (normalise(own, example.language) for own in (text, *example.answers))
    if example.needles:
        found = sum(_holds(text, needle) for needle in example.needles) / len(example.needles)
    else:
        found = float(any(f" {gold} " in f" {answer} " for gold in golds))
    f1 = max(_f1(answer, gold) for gold in golds)
    english = example.language == "en"
    overlaps = (
        [_ROUGE.score(g, text) for g in example.answers]
        if english
        else [_BY_SPACES.score(g, answer) for g in golds]
    )
    return {
        "f1": f1,
        "exact_match": float(answer in golds),
        "rouge_l": float(max(overlap["rougeL"].fmeasure for overlap in overlaps)),
        "found": found,
        "score": found if example.needles else f1,
        "stale": float(bool(example.stale) and _holds(text, example.stale)),
    }


def terms_lost(text: str, reference: str) -> dict[str, Any]:
    """The numbers and names that `reference` has, and those of them that `text` lacks.

    A name is a word with a capital that does not open a sentence or a line.
    """
    terms = set(_NUMBER.findall(_LIST_MARK.sub("", reference)))
    terms |= {word for word in _INNER_WORD.findall(reference) if word[0].isupper() and len(word) > 1}
    return {"terms": len(terms), "terms_lost": sorted(term for term in terms if not _holds(text, term))}


def kl(reference: Tensor, other: Tensor) -> float:
    """KL(reference || other) in nats, summed over the rows of two [places, vocabulary] log-probabilities."""
    terms = reference.double().exp() * (reference.double() - other.double())
    return max(0.0, float(terms.nansum()))  # NaN is 0 times infinity, where a token is impossible.


class Interval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None
    """With `low`, the 95% bootstrap interval. None if there are too few questions for one."""


Statistic = Callable[..., Any]


def _resampled(values: Sequence[float], statistic: Statistic) -> NDArray[np.float64]:
    """The draws depend only on the length, which pairs equally long lists."""
    draw, data = np.random.default_rng(0), np.asarray(values, np.float64)
    batches = (draw.integers(len(data), size=(500, len(data))) for _ in range(_RESAMPLES // 500))
    return np.concatenate([statistic(data[batch], axis=1) for batch in batches])


def _interval(value: float, resampled: NDArray[np.float64], count: int) -> Interval:
    ends = np.quantile(resampled, [_TAIL, 1 - _TAIL]).tolist() if count >= LEAST_QUESTIONS else ()
    return Interval(float(value), *ends)


def estimate(values: Sequence[float], statistic: Statistic = np.mean) -> Interval:
    return _interval(statistic(values), _resampled(values, statistic), len(values))


def difference(values: Sequence[float], others: Sequence[float]) -> Interval:
    return estimate([value - other for value, other in zip(values, others, strict=True)])


def score_change(scores: Sequence[float], others: Sequence[float]) -> Interval:
    """The difference of scores from 0 to 1, which leaves room for a loss or a win too rare to have come up.

    Resampling knows only of those that did, and gives no width at all where no answer changed.
    """
    value, low, high = change = difference(scores, others)
    if low is None or high is None or scores is others:
        return change
    unseen = 1 - _TAIL ** (1 / len(scores))
    return Interval(value, min(low, value - unseen * (1 + value)), max(high, value + unseen * (1 - value)))


def quotient(
    values: Sequence[float], others: Sequence[float], statistic: Statistic = np.mean
) -> Interval | None:
    """Paired. None where some resample would divide by 0."""
    above, below = _resampled(values, statistic), _resampled(others, statistic)
    return (
        _interval(statistic(values) / statistic(others), above / below, len(values)) if below.all() else None
    )


def geometric_mean(divergences: Any, axis: int | None = None) -> Any:
    return np.exp(np.log(np.maximum(divergences, _LEAST_KL)).mean(axis))
