"""Mistakes and unruly text, through the command."""

import io
import subprocess
import sys

import pytest

from helpers import QUESTION, kv_files, python
from qcfuse.utils.terminal import printable
from qcfuse_eval.bench.indexing import measure

STEERING = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e"


@pytest.mark.parametrize(
    ("arguments", "cause", "remedy"),
    [
        ([" \n"], "question is empty", "Ask something"),
        (["Why?", "--tenant", "nobody"], "store is empty", "qcfuse index"),
        (["Why?", "--ratio", "-0.1"], "ratio is -0.1", "from 0 to 1"),
        (["Why?", "--ratio", "nan"], "ratio is nan", "from 0 to 1"),
        (["Why?", "--method", "magic"], "no method 'magic'", "qcfuse-paper"),
        (["Why?", "--model", "/no/such/model"], "/no/such/model", "Check the name"),
        (["Why not? " * 1500], "context window", "shorter"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_its_cause_and_remedy_and_changes_nothing(
    rag, cli, docs, store, arguments, cause, remedy
):
    rag.add(docs, precompute=False)
    manifest = (store / "qcfuse-store.json").read_bytes()
    status, output, errors = cli("ask", *arguments, "--store", store)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert (cause in errors, remedy in errors) == (True, True)
    assert (kv_files(store), (store / "qcfuse-store.json").read_bytes()) == ([], manifest)


HEAVY = """
import atexit, sys
heavy = {"torch", "numpy", "faiss", "pypdf", "mammoth", "httpx", "matplotlib", "rich.console"}
atexit.register(lambda: print(sorted(heavy & sys.modules.keys())))
from qcfuse.cli import main
main()
"""


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["store", "verify", "--help"], 0), (["index"], 2), (["asc"], 2), (["ask", ""], 2)],
)
def test_help_and_usage_errors_import_nothing_heavy(arguments, status):
    process = python(HEAVY, *arguments, stderr=subprocess.DEVNULL)
    assert (process.communicate()[0][-3:], process.returncode) == ("[]\n", status)


def test_names_and_text_cannot_steer_the_terminal(cli, tiny, docs, store):
    (docs / f"{STEERING}[bold].txt").write_text(f"The captain of the ferry is {STEERING}.")
    results = [
        cli("ask", QUESTION, "--docs", docs, "--store", store, "--model", tiny(), "--tenant", STEERING),
        cli("store", "info", "--store", store),
        cli("store", "remove", f"{STEERING}?", "--store", store),
    ]
    for _, output, errors in results:
        assert r"\x1b]0;title\x07" in output + errors
        assert not set(output + errors) & set("\x1b\x07\x9b\u202e\r")


def test_a_warning_spells_out_what_would_steer_the_terminal():
    code = (
        "import logging, sys; from qcfuse.utils.terminal import show_warnings; show_warnings();"
        "logging.getLogger('qcfuse.rag').warning('Skipped %s', sys.argv[1])"
    )
    output, _ = python(code, "a\x1b[2J.txt", stderr=subprocess.STDOUT).communicate()
    assert output == "Warning: Skipped a\\x1b[2J.txt\n"


def test_text_that_the_terminal_cannot_encode_is_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert printable("Zoë") == r"Zo\xeb"


@pytest.mark.slow
def test_bench_index_does_all_the_work_that_it_times():
    result, text, _ = measure("5kB")
    assert all(run["encoded"] == run["chunks"] > run["text_bytes"] / 1000 for run in result["runs"])
    assert "10x the text took" in text
