"""From rows of results to the figures and tables of a report."""

import csv
import io

import pytest

from qcfuse_eval.quality import tables
from qcfuse_eval.quality.summary import SCORES, Tolerance, fastest_within, summarise

NAME = "=my_method 50%"
# For each method and ratio: TTFT, and for each of four questions the KL and the score.
RESULTS = {
    ("full", 1): (100, [0, 0, 0, 0], [1, 1, 1, 0]),
    (NAME, 0.1): (20, [0.4, 0.4, 0.1, 0.1], [1, 0, 1, 1]),
    (NAME, 0.3): (40, [0.1, 0.1, 0.025, 0.025], [1, 1, 1, 0]),
    ("shuffled", 1): (100, [0.8, 0.8, 0.8, 0.8], [0, 1, 1, 0]),
    ("no-context", 0): (5, [9, 9, 9, 9], [1, 0, 0, 0]),
}


@pytest.fixture(scope="module")
def lines():
    rows = [
        {"data": "d", "method": method, "ratio": ratio, "ttft_ms": ms, "kl": kls[n], "rows": ms}
        | {"encoding": "bare" if method == NAME else None, "finish_reason": "stop" if n else "length"}
        | {"same": 1, "stale": 0, "unfused": 0, "recomputed_tokens": 1, **dict.fromkeys(SCORES, scores[n])}
        for n in range(4)
        for (method, ratio), (ms, kls, scores) in RESULTS.items()
    ]
    return summarise(rows)["d"]


def test_a_method_is_set_against_full_prefill_and_both_controls(lines):
    _, low, high, *_ = lines
    assert (low["cut_short"], low["cost"], low["speedup_interval"]) == (0.25, 0.2, (5, 5, 5))
    assert high["first_typical_kl_share"] == pytest.approx((4, 4, 4))
    assert low["kl_over_shuffled"].value == pytest.approx(0.25)
    assert (low["score_over_shuffled"].value, low["score_over_no_context"].value) == (0.25, 0.5)
    assert (low["needed_questions"], low["needed_score"], high["needed_score"]) == (2, 0.5, 1)


@pytest.mark.parametrize(
    ("tolerance", "ratio"), [(("kl", 0.3), 0.1), (("kl", 0.1), 0.3), (("kl", 0.01), None), (("f1", 1), 0.1)]
)
def test_the_headline_is_the_fastest_line_within_the_tolerance(lines, tolerance, ratio):
    best = fastest_within(lines, Tolerance(*tolerance))
    assert {method: line and line["ratio"] for method, line in best.items()} == {NAME: ratio}


def test_facts_are_lost_and_won_against_full_prefill_question_by_question(lines):
    counts = [(line["right"], line["lost"], line["won"], line["net_lost"].value) for line in lines]
    assert counts == [(3, 0, 0, 0), (3, 1, 1, 0), (3, 0, 0, 0), (2, 1, 0, 0.25), (1, 2, 0, 0.5)]


def test_a_name_stays_text_in_a_spreadsheet_and_in_latex(lines):
    _, low, *_ = csv.DictReader(io.StringIO(tables.as_csv({"d": lines})))
    assert (low["method"], float(low["kl"]), float(low["ttft_interval_high"])) == (f"'{NAME}", 0.25, 20)
    text = tables.latex("a&b", tables.grids(lines)[0])
    assert (r"=my\_method 50\% & bare & 0.1 &" in text, r"\caption{a\&b}" in text) == (True, True)
