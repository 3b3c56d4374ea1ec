"""How good an answer is, and how sure a mean is."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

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
    """Each from 0 to 1, against whichever alias suits it best."""
    answer, golds = normalise(text), [normalise(gold) for gold in example.answers]
    if example.needles:
        found = sum(needle.lower() in text.lower() for needle in example.needles) / len(example.needles)
    else:
        found = float(any(f" {gold} " in f" {answer} " for gold in golds))
    return {
        "f1": max(_f1(answer, gold) for gold in golds),
        "exact_match": float(answer in golds),
        "rouge_l": float(max(_ROUGE.score(gold, text)["rougeL"].fmeasure for gold in example.answers)),
        "found": found,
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


def _resampled(values: Sequence[float]) -> NDArray[np.float64]:
    """Means of resamples. The draws depend only on the length, which pairs equally long lists."""
    draw, data = np.random.default_rng(0), np.asarray(values, np.float64)
    batches = (draw.integers(len(data), size=(100, len(data))) for _ in range(_RESAMPLES // 100))
    return np.concatenate([data[batch].mean(1) for batch in batches])


def mean(values: Sequence[float]) -> Interval:
    return Interval(float(np.mean(values)), *np.quantile(_resampled(values), [0.025, 0.975]).tolist())


def difference(values: Sequence[float], others: Sequence[float]) -> Interval:
    return mean([value - other for value, other in zip(values, others, strict=True)])


def quotient(values: Sequence[float], others: Sequence[float]) -> Interval | None:
    """Of the means, paired. None where some resample would divide by 0."""
    above, below = _resampled(values), _resampled(others)
    if not below.all():
        return None
    return Interval(sum(values) / sum(others), *np.quantile(above / below, [0.025, 0.975]).tolist())
