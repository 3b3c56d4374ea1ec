"""From rows of results to the figures and tables of a report."""

import csv
import io

import numpy as np
import pytest

from qcfuse.cli import evaluate
from qcfuse_eval import plots
from qcfuse_eval.quality import report
from qcfuse_eval.quality.scores import Facts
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


def summary_of(results, repeats=1, data="d", unfused=()):
    rows = [
        {"data": data, "method": method, "ratio": ratio, "ttft_ms": ms, "kl": kls[n], "rows": ms}
        | {"encoding": "bare" if method == NAME else None, "finish_reason": "stop" if n else "length"}
        | {"same": 1, "stale": 0, "unfused": n in unfused, "recomputed_tokens": 1}
        | dict.fromkeys(SCORES, scores[n])
        for (method, ratio), (ms, kls, scores) in results.items()
        for n in [*range(len(scores))] * repeats
    ]
    return summarise(rows)[data]


def scored(full, ours, **options):
    results = {("full", 1): (100, [0] * len(full), full), (NAME, 0.1): (20, [0.05] * len(full), ours)}
    return summary_of(results, **options)


@pytest.fixture(scope="module")
def lines():
    return summary_of(RESULTS, 5)


def test_a_method_is_set_against_full_prefill_and_both_controls(lines):
    _, low, high, *_ = lines
    assert (low["cut_short"], low["cost"], low["speedup_interval"]) == (0.25, 0.2, (5, 5, 5))
    assert high["first_typical_kl_share"] == pytest.approx((4, 4, 4))
    assert low["kl_over_shuffled"].value == pytest.approx(0.25)
    assert (low["score_over_shuffled"].value, low["score_over_no_context"].value) == (0.25, 0.5)
    assert (low["needed_questions"], low["needed_score"], high["needed_score"]) == (10, 0.5, 1)


@pytest.mark.parametrize(
    ("tolerance", "ratio"), [(("kl", 0.3), 0.1), (("kl", 0.1), 0.3), (("kl", 0.01), None), (("f1", 1), 0.1)]
)
def test_the_headline_is_the_fastest_line_within_the_tolerance(lines, tolerance, ratio):
    best = fastest_within(lines, Tolerance(*tolerance))
    assert {method: line and line["ratio"] for method, line in best.items()} == {NAME: ratio}


def test_facts_are_lost_and_won_against_full_prefill_question_by_question(lines):
    counts = [(line["right"], line["lost"], line["won"], line["net_lost"].value) for line in lines]
    assert counts == [(15, 0, 0, 0), (15, 5, 5, 0), (15, 0, 0, 0), (10, 5, 0, 0.25), (5, 10, 0, 0.5)]


def test_a_name_stays_text_in_a_spreadsheet_and_in_latex(lines):
    _, low, *_ = csv.DictReader(io.StringIO(report.as_csv({"d": lines})))
    assert (low["method"], float(low["kl"]), float(low["ttft_interval_high"])) == (f"'{NAME}", 0.25, 20)
    text = report.latex("a&b", list(map(report.fidelity, lines)))
    assert (r"=my\_method 50\% & bare & 0.1 &" in text, r"\caption{a\&b}" in text) == (True, True)


@pytest.mark.parametrize(
    ("full", "ours", "unfused", "verdict"),
    [
        ([1], [0], (), "too few to tell"),
        ([1] * 4 + [0] * 10, [1] * 3 + [0] * 11, (), "too few to tell"),
        ([1] * 3 + [0] * 97, [1] * 3 + [0] * 97, (), "too few to tell"),
        ([1] * 50, [1] * 50, range(50), "never fused"),
        ([1] * 50, [1] * 50, range(45), "too few to tell"),
        ([1] * 34, [1] * 34, (), "too few to tell"),
        ([1] * 35, [1] * 35, (), "keeps the facts"),
        ([1] * 8, [1] * 4 + [0] * 4, (), "loses facts"),
        ([0] * 8, [0] * 8, (), "full prefill fails too"),
    ],
)
def test_a_verdict_is_one_that_the_fused_questions_can_bear(full, ours, unfused, verdict):
    line = evaluate._judged({"d": scored(full, ours, unfused=unfused)})["d"]
    assert (line["verdict"], line["fused_questions"]) == (verdict, len(full) - len(unfused))


def test_an_old_value_is_never_chance_and_one_kinds_loss_is_not_averaged_away():
    assert Facts(100, kept=99, lost=1, won=0, stale=1).verdict == "loses facts"
    pooled, kind = scored([1] * 200 + [0] * 4, [0] * 4 + [1] * 200), scored([1] * 4, [0] * 4)
    assert evaluate._judged({"d": pooled})["d"]["verdict"] == "keeps the facts"
    assert evaluate._judged({"pooled": pooled, "d": kind})["pooled"]["verdict"] == "loses facts"


@pytest.mark.parametrize("count", [1, 8, 14, 40, 300])
@pytest.mark.parametrize(
    ("lost", "won", "wrong"), [(0.13, 0.02, "keeps the facts"), (0.1, 0.1, "loses facts")]
)
def test_a_verdict_is_seldom_wrong_at_any_number_of_questions(count, lost, won, wrong):
    draws = np.random.default_rng(0).multinomial(count, [1 - lost - won, lost, won], 2000).tolist()
    assert np.mean([Facts(count, *draw, stale=0).verdict == wrong for draw in draws]) < 0.06


@pytest.mark.parametrize("count", [2, 5, 19])
def test_too_few_questions_get_no_interval_and_no_promise(count):
    own = scored([0.8, 0.6, *[1] * (count - 2)], [1] * count)
    assert not any("[" in cell for grid in report.grids(own) for row in grid for cell in row.values())
    _, row = csv.DictReader(io.StringIO(report.as_csv({"d": own})))
    assert {value for name, value in row.items() if name.endswith(("_low", "_high"))} == {""}
    assert "too few to tell" in "".join(report._headline(own, Tolerance("kl", 0.1)))


def test_questions_on_which_nothing_changed_do_not_show_that_nothing_can():
    few, many = (scored([1] * count, [1] * count) for count in (20, 400))
    assert few[1]["f1_change"] == few[1]["net_lost"] == pytest.approx((0, -0.168, 0.168), abs=1e-3)
    assert few[0]["f1_change"] == (0, 0, 0)
    headlines = ["".join(report._headline(own, Tolerance("f1", 1))) for own in (few, many)]
    assert ["too few to tell" in headline for headline in headlines] == [True, False]


@pytest.mark.parametrize("repeats", [1, 4])
@pytest.mark.parametrize(("full", "ours"), [([1, 0, 0, 0, 0], [0] * 5), ([0, 1, 1, 1, 1], [1] * 5)])
def test_a_plots_bars_stay_within_the_range_of_a_score(full, ours, repeats, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "_save", lambda figure, *_: figures.append(figure))
    plots.plot_quality(scored(full, ours, repeats=repeats), "ratio", "Title", tmp_path / "plot")
    bars = [bar for axes in figures[0].axes[1:] for bar in axes.collections[0].get_segments() if len(bar)]
    assert len(bars) == (2 if repeats > 1 else 0)
    assert all(0 <= low < high <= 100 for (_, low), (_, high) in bars)
