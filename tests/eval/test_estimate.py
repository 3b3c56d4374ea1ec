"""`qcfuse estimate`, against a real service."""

import json
import random

import pytest

from finding.test_finding import TEXTS, numbered, user
from helpers import QUESTION, kv_files
from qcfuse_eval.estimating import estimate as estimating
from servers import served

SYSTEM = {"role": "system", "content": "You are the help desk of a ferry company. Be brief. " * 6}


def traffic(count, seed=0):
    """Questions on popular passages, some with a salt, some plain, and some that go on from another."""
    draw, bodies = random.Random(seed), []
    for number in range(count):
        passages = list(dict.fromkeys(draw.choices(TEXTS[:20], [1 / n for n in range(1, 21)], k=4)))
        messages = [SYSTEM, *numbered(passages, f"What does notice {number} say?")]
        if number % 7 == 6:
            messages = [*bodies[-1]["messages"], {"role": "assistant", "content": "So."}, user(QUESTION)]
        bodies.append({"messages": messages, "max_tokens": 1, "cache_salt": "s" if number % 5 == 3 else None})
    return bodies


@pytest.fixture
def run(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(lines, *options):
        if isinstance(lines, list):
            text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
            (lines := tmp_path / "log.jsonl").write_text(text)
        status, result, errors = cli("estimate", lines, "--model", tiny(), "--dtype", "float32", *options)
        return errors if status else result

    return run


@pytest.mark.parametrize("count", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_its_counts_are_those_of_a_real_service(run, tiny, tmp_path, monkeypatch, count):
    bodies, computed = traffic(count), {"find": 0, "none": 0}
    for context in computed:
        with served(tiny(), tmp_path / context) as service:
            runtime = service.service.runtime
            # As if it were idle between requests.
            runtime.engine._background_encoder.add = lambda *given, own=runtime.engine, **_: own.precompute(
                *given[:2]
            )
            for body in bodies:
                usage = service.post("/v1/chat/completions", **body, context=context).json()["usage"]
                computed[context] += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
                runtime.finder.finish("one")
    result = run(bodies, "--json")
    assert result["prefix"]["computed_tokens"] == pytest.approx(computed["none"], rel=0.01)
    assert result["fused"]["computed_tokens"] == pytest.approx(computed["find"], rel=0.01)
    assert result["gain"] > 1.1
    stored = sum(file.stat().st_size for file in kv_files(tmp_path / "find"))
    assert result["fused"]["disk_bytes"] == pytest.approx(stored, rel=0.02)


def test_a_second_process_gives_the_same_and_nothing_is_written_but_the_plot(run, tmp_path, monkeypatch):
    expected = run(bodies := traffic(40), "--json", "--disk-budget", "1MB")
    assert expected["disk_budgets"][0]["gain"] < expected["gain"] < expected["disk_budgets"][-1]["gain"]
    monkeypatch.setattr(estimating, "_LONG_LOG_BYTES", 0)
    assert run(bodies, "--json", "--disk-budget", "1MB", "--plot", "gain.png") == expected
    assert sorted(file.name for file in tmp_path.iterdir()) == ["gain.png", "log.jsonl"]


def test_it_says_when_fusion_will_not_pay(run):
    bodies = [{"messages": [user(f"{text} {QUESTION}")]} for text in TEXTS]
    assert "will not pay on this traffic: most of the tokens that it computes were no known" in run(bodies)


def test_learned_text_expires_by_the_logs_own_times(run):
    def gain(hours):
        times = (f"2026-01-{1 + hours * n // 24:02}T{hours * n % 24:02}:00:00Z" for n in range(20))
        return run([{"timestamp": t, "body": b} for t, b in zip(times, traffic(20), strict=True)], "--json")[
            "gain"
        ]

    assert gain(25) == 1 < gain(1)


def test_a_clock_that_starts_again_goes_on_expiring_and_a_log_that_runs_backwards_is_refused(run):
    def at(hours):
        return run([{"timestamp": 3600 * h, **b} for h, b in zip(hours, traffic(12), strict=True)], "--json")

    restarted = at([0, 1000, *range(0, 250, 25)])
    assert restarted["warm_up"]["steps"][-1]["seconds"] == 3600 * (1000 + 225)
    assert restarted["fused"]["requests"] == 0
    assert at([n / 2 + 0.6 * (n % 2) for n in range(12)])["warm_up"]["steps"][-1]["seconds"] == 3600 * 6.1
    assert "goes back by over an hour at line 3 of" in at(range(12, 0, -1))


def test_a_stores_passages_count_and_it_is_left_as_it_was(run, open_rag, store):
    with open_rag() as rag:
        rag.precompute(TEXTS[:20])
    before = {
        file: file.read_bytes() for file in store.rglob("*") if file.is_file() and "lock" not in file.name
    }
    known, cold = run(traffic(6), "--store", store, "--json"), run(traffic(6), "--json")
    assert (known["gain"] > cold["gain"] + 0.1, known["fused"]["indexed_tokens"] > 1000) == (True, True)
    assert before == {file: file.read_bytes() for file in before}


def test_bad_lines_are_counted_and_named_but_never_quoted(run):
    lines = [
        {"prompt": "Once upon a time"},
        '{"messages": [{"role": "user", "content": "Private',
        "[1]",
        {"messages": "Private"},
        {"messages": [{"role": "Private", "content": "x"}]},
        "",
        {"messages": [user("Private " * 3000)]},
        {"messages": [user("Hello")], "timestamp": "Private"},
        {"input": "Hello"},
        {"messages": [user("Hello")], "method": "Private"},
    ]
    result, text = run(lines, "--json"), run(lines)
    named = sorted(line for cause in result["bad_lines"]["causes"] for line in cause["lines"])
    assert (result["requests"], result["bad_lines"]["count"], named) == (2, 7, [2, 3, 4, 5, 7, 8, 10])
    assert ("Private" in text, "`timestamp` is refused: 8" in text) == (False, True)
    assert "no request that can be served. At line 1, it is not a JSON object" in run(["[1]"])


def test_ragpulse_keeps_its_lengths_and_one_session_teaches_nothing(run, cli, tmp_path):
    def write(name, records):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))

    def trace(session):
        return [
            {
                "timestamp": str(n),
                "session_id": session(n),
                "hash_ids": {
                    "sys_prompt": [0, n + 1],
                    "passages_ids": random.Random(n).sample(range(6), 4),
                    "history": [n],
                    "user_input": [n],
                },
            }
            for n in range(count)
        ]

    (folder := tmp_path / "pulse").mkdir()
    tables = {"1_sys_prompt": 100, "2_passages": 150, "3_history": 30, "4_user_input": 10, "5_web_search": 9}
    for name, length in tables.items():
        key = f"{name[2:].removesuffix('s')}_id"
        write(name, [{key: n, "token_length": length} for n in range(20)])
    count = 12
    write("0_trace", trace(str))
    result, indexed = run(folder, "--json"), run(folder, "--json", "--indexed")
    assert result["prompt_tokens"] == pytest.approx(12 * 840, rel=0.05)
    assert 1.2 < result["gain"] < indexed["gain"]
    assert cli("bench", "cache", folder, "--capacity", 6, "--json")[1]["hit_rate"]["lfu"] == 42 / 48
    count = 2
    write("0_trace", trace(lambda _: "the same"))
    assert run(folder, "--json")["fused"]["encoded_tokens"] == 0
