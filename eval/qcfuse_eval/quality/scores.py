"""Grading answers and tool calls, and the statistics that say how certain a difference is."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import comb, sqrt
from types import SimpleNamespace
from typing import Any, NamedTuple
from unicodedata import category

import numpy as np
from numpy.typing import NDArray
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from torch import Tensor

from qcfuse.example import Example
from qcfuse_eval.data.formats import HAN

_OPTIONAL = ""
"""Among an argument's allowed values, this one means that it may be left out."""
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
MIN_QUESTIONS = 20
"""Resampling fewer questions than this gives an interval that is far too narrow."""
_MIN_KL = 1e-4
"""Below this, rounding would sway a geometric mean."""
MAX_LOST = 0.1
KEEPS, LOSES = "keeps the facts", "loses facts"
_Z, _SIGNIFICANCE = 1.96, 0.05


def _calls(text: str) -> Iterator[tuple[Any, Any]]:
    """The name and the arguments of each JSON object that has both, whatever tags stand around it."""
    for opening in re.finditer(r'\{\s*"name"', text):
        try:
            call, _ = json.JSONDecoder().raw_decode(text, opening.start())
        except ValueError:
            continue
        if isinstance(arguments := call.get("arguments", call.get("parameters")), Mapping):
            yield call["name"], arguments


def _is_allowed(value: Any, allowed: Any) -> bool:
    if isinstance(value, Mapping) and isinstance(allowed, Mapping):
        return _arguments_match(value, allowed)
    if isinstance(value, list) and isinstance(allowed, list):
        return len(value) == len(allowed) and all(map(_is_allowed, value, allowed))
    if isinstance(value, str) and isinstance(allowed, str):
        return re.sub(r"[ ,./_*^-]", "", value).lower() == re.sub(r"[ ,./_*^-]", "", allowed).lower()
    return bool(value == allowed)


def _arguments_match(arguments: Mapping[str, Any], allowed: Mapping[str, Any]) -> bool:
    choices = {key: values if isinstance(values, list) else [values] for key, values in allowed.items()}
    return arguments.keys() <= choices.keys() and all(
        any(_is_allowed(arguments.get(key, _OPTIONAL), value) for value in values or [_OPTIONAL])
        for key, values in choices.items()
    )


def tool_calls_match(text: str, wanted: Sequence[Mapping[str, Any]]) -> bool:
    """Whether an answer makes exactly the `wanted` tool calls, by BFCL's rules."""
    made = list(_calls(text))
    return len(made) == len(wanted) and all(
        any(name == tool and _arguments_match(arguments, allowed) for name, arguments in made)
        for call in wanted
        for tool, allowed in call.items()
    )


def normalise(text: str, language: str = "en") -> str:
    """Normalise as the official scripts do: lower case, with no punctuation, articles or extra spaces.

    Beyond English it follows MLQA's script, in which each Chinese character is a word.
    """
    text = text.lower().translate(_NO_PUNCTUATION)
    if language != "en":
        text = re.sub(HAN, r" \g<0> ", "".join(c for c in text if not category(c).startswith("P")))
    if language in _ARTICLES:
        text = re.sub(rf"\b({_ARTICLES[language]})\b", " ", text)
    return " ".join(text.split())


def _contains(text: str, value: str) -> bool:
    """Whether `text` has `value` as a whole, so that 150 is not found in 1500 or in 150.5."""
    return bool(re.search(rf"(?<![0-9a-z])(?<!\d[.,]){re.escape(value.lower())}(?![.,]?\d)", text.lower()))


def _f1(answer: str, gold: str) -> float:
    """The F1 of normalised texts. HotpotQA and 2WikiMQA give no partial credit around a yes or a no."""
    if answer != gold and (answer in _ALL_OR_NOTHING or gold in _ALL_OR_NOTHING):
        return 0.0
    words, gold_words = answer.split(), gold.split()
    shared = (Counter(words) & Counter(gold_words)).total()
    return 2 * shared / (len(words) + len(gold_words)) if shared else 0.0


def grade(text: str, example: Example) -> dict[str, float]:
    """Score an answer from 0 to 1 in each metric, against its best alias. `score` is the task's main one."""
    if example.calls:
        right = float(tool_calls_match(text, example.calls))
        return dict.fromkeys(("f1", "exact_match", "rouge_l", "found", "score"), right) | {"stale": 0.0}
    answer, *golds = (normalise(raw, example.language) for raw in (text, *example.answers))
    if example.needles:
        found = sum(_contains(text, needle) for needle in example.needles) / len(example.needles)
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
        "stale": float(bool(example.stale) and _contains(text, example.stale)),
    }


def terms_lost(text: str, reference: str) -> dict[str, Any]:
    """The numbers and names that `reference` has, and those of them that `text` lacks.

    A name is a word with a capital that does not open a sentence or a line.
    """
    terms = set(_NUMBER.findall(_LIST_MARK.sub("", reference)))
    terms |= {word for word in _INNER_WORD.findall(reference) if word[0].isupper() and len(word) > 1}
    return {"terms": len(terms), "terms_lost": sorted(term for term in terms if not _contains(text, term))}


def kl(reference: Tensor, other: Tensor) -> float:
    """KL(reference || other) in nats, summed over the rows of two [places, vocabulary] log-probabilities."""
    terms = reference.double().exp() * (reference.double() - other.double())
    return max(0.0, float(terms.nansum()))  # NaN is 0 times infinity, where a token is impossible.


class Interval(NamedTuple):
    """A value with its 95% bootstrap interval, whose ends are None if there are too few questions."""

    value: float
    low: float | None = None
    high: float | None = None


Statistic = Callable[..., Any]


def _resampled(values: Sequence[float], statistic: Statistic) -> NDArray[np.float64]:
    """Bootstrap a statistic. The draws depend only on the length, so equally long lists are paired."""
    draw, data = np.random.default_rng(0), np.asarray(values, np.float64)
    batches = (draw.integers(len(data), size=(500, len(data))) for _ in range(_RESAMPLES // 500))
    return np.concatenate([statistic(data[batch], axis=1) for batch in batches])


def _interval(value: float, resampled: NDArray[np.float64], count: int) -> Interval:
    ends = np.quantile(resampled, [_TAIL, 1 - _TAIL]).tolist() if count >= MIN_QUESTIONS else ()
    return Interval(float(value), *ends)


def bootstrap(values: Sequence[float], statistic: Statistic = np.mean) -> Interval:
    return _interval(statistic(values), _resampled(values, statistic), len(values))


def difference(values: Sequence[float], others: Sequence[float]) -> Interval:
    return bootstrap([value - other for value, other in zip(values, others, strict=True)])


def score_change(scores: Sequence[float], others: Sequence[float]) -> Interval:
    """The paired difference of scores from 0 to 1, widened for a loss or a win too rare to have come up.

    Resampling knows only of changes that occurred, and gives no width at all where no answer changed.
    """
    value, low, high = change = difference(scores, others)
    if low is None or high is None or scores is others:
        return change
    unseen = 1 - _TAIL ** (1 / len(scores))
    return Interval(value, min(low, value - unseen * (1 + value)), max(high, value + unseen * (1 - value)))


def quotient(
    values: Sequence[float], others: Sequence[float], statistic: Statistic = np.mean
) -> Interval | None:
    """The ratio of a statistic of two paired lists, or None if some resample would divide by 0."""
    above, below = _resampled(values, statistic), _resampled(others, statistic)
    return (
        _interval(statistic(values) / statistic(others), above / below, len(values)) if below.all() else None
    )


def geometric_mean(divergences: Any, axis: int | None = None) -> Any:
    return np.exp(np.log(np.maximum(divergences, _MIN_KL)).mean(axis))


class Facts(NamedTuple):
    """Counts of facts kept, lost and won, among fused questions: a full prefill says nothing of fusion."""

    questions: int
    kept: int
    lost: int
    won: int
    stale: int

    @property
    def most_lost(self) -> float:
        """The upper end of a 95% interval for lost less won, as a share of the facts that either side had.

        It is Newcombe's, from the Wilson intervals of the two shares.
        """
        if not (facts := self.kept + self.lost + self.won):
            return 1.0
        lost, won = self.lost / facts, self.won / facts
        up, down = _wilson(lost, facts, +1) - lost, won - _wilson(won, facts, -1)
        opposed = sqrt(lost * won / ((1 - lost) * (1 - won))) if lost and won else 0
        return min(1.0, lost - won + sqrt(up**2 + down**2 + 2 * opposed * up * down))

    @property
    def verdict(self) -> str:
        if not self.questions:
            return "never fused"
        if self.stale or _mid_p(self.lost, self.won) < _SIGNIFICANCE:  # Only a cache can know an old value.
            return LOSES
        if not self.kept + self.lost:
            return "full prefill fails too"
        return KEEPS if self.most_lost <= MAX_LOST else "too few to tell"


def _wilson(share: float, count: int, side: int) -> float:
    spread = _Z * sqrt(share * (1 - share) / count + (_Z / 2 / count) ** 2)
    return (share + _Z**2 / 2 / count + side * spread) / (1 + _Z**2 / count)


def _mid_p(lost: int, won: int) -> float:
    """McNemar's test, one-sided: how often chance alone would lose so many of the answers that changed."""
    changed = lost + won
    more = sum(comb(changed, count) for count in range(lost + 1, changed + 1))
    return (2 * more + comb(changed, lost)) / 2 ** (changed + 1)
