"""How good an answer is, and how sure a mean is."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from torch import Tensor

from qcfuse_eval.data.layouts import Example

_ROUGE = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = ("yes", "no", "noanswer")
_RESAMPLES = 10_000
_LEAST_KL = 1e-4
"""Below this, rounding would sway a geometric mean."""


def normalise(text: str) -> str:
    """As the official scripts do: lower case, with no punctuation, articles or extra spaces."""
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def _f1(answer: str, gold: str) -> float:
    """Of normalised texts. HotpotQA and 2WikiMQA give no partial credit around a yes or a no."""
    if answer != gold and (answer in _ALL_OR_NOTHING or gold in _ALL_OR_NOTHING):
        return 0.0
    ours, theirs = answer.split(), gold.split()
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def grade(text: str, example: Example) -> dict[str, float]:
    """Each from 0 to 1, against whichever alias suits it best. `score` is the task's own measure."""
    answer, golds = normalise(text), [normalise(gold) for gold in example.answers]
    if example.needles:
        found = sum(needle.lower() in text.lower() for needle in example.needles) / len(example.needles)
    else:
        found = float(any(f" {gold} " in f" {answer} " for gold in golds))
    f1 = max(_f1(answer, gold) for gold in golds)
    return {
        "f1": f1,
        "exact_match": float(answer in golds),
        "rouge_l": float(max(_ROUGE.score(gold, text)["rougeL"].fmeasure for gold in example.answers)),
        "found": found,
        "score": found if example.needles else f1,
    }


def kl(reference: Tensor, other: Tensor) -> float:
    """KL(reference || other) in nats, summed over the rows of two [places, vocabulary] log-probabilities."""
    terms = reference.double().exp() * (reference.double() - other.double())
    return max(0.0, float(terms.nansum()))  # NaN is 0 times infinity, where a token is impossible.


class Interval(NamedTuple):
    value: float
    low: float
    high: float
    """With `low`, the 95% bootstrap interval."""


Statistic = Callable[..., Any]


def _resampled(values: Sequence[float], statistic: Statistic) -> NDArray[np.float64]:
    """The draws depend only on the length, which pairs equally long lists."""
    draw, data = np.random.default_rng(0), np.asarray(values, np.float64)
    batches = (draw.integers(len(data), size=(500, len(data))) for _ in range(_RESAMPLES // 500))
    return np.concatenate([statistic(data[batch], axis=1) for batch in batches])


def _interval(value: float, resampled: NDArray[np.float64]) -> Interval:
    return Interval(float(value), *np.quantile(resampled, [0.025, 0.975]).tolist())


def estimate(values: Sequence[float], statistic: Statistic = np.mean) -> Interval:
    return _interval(statistic(values), _resampled(values, statistic))


def difference(values: Sequence[float], others: Sequence[float]) -> Interval:
    return estimate([value - other for value, other in zip(values, others, strict=True)])


def quotient(
    values: Sequence[float], others: Sequence[float], statistic: Statistic = np.mean
) -> Interval | None:
    """Paired. None where some resample would divide by 0."""
    above, below = _resampled(values, statistic), _resampled(others, statistic)
    return _interval(statistic(values) / statistic(others), above / below) if below.all() else None


def geometric_mean(divergences: Any, axis: int | None = None) -> Any:
    return np.exp(np.log(np.maximum(divergences, _LEAST_KL)).mean(axis))
