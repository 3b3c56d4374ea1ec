"""What an operator relies on: logs, settings, true replies during an outage, and a clean death."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
import typer

from helpers import QUESTION, ROOT, A, B, kv_files_of, nested, python
from preloaded import preloaded
from qcfuse.cli import app
from qcfuse.engines.sglang.launch import free_port
from qcfuse.rag.catalogue import Document
from qcfuse.server.app import run
from qcfuse.types import Passage
from qcfuse.utils.files import ScratchFolder
from qcfuse.utils.terminal import LOG_FORMATS
from servers import eventually, served

HOLDS_A_FOLDER = (
    "from qcfuse.utils import files; kept = files.ScratchFolder(); print(kept.path, flush=True); input()"
)


@pytest.fixture
def own(tiny, store):
    with served(tiny(), store) as started:
        yield started


def test_each_request_has_an_id_and_one_log_line_without_its_text(own, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "qcfuse")
    replies = [own.chat("two", documents=[A, B], on_miss="inline", max_tokens=3, ratio=0.25, stream=True)]
    own.http.headers["X-Request-ID"] = "trace-7"
    replies += [own.http.delete("/v1/documents/Ysolde")]
    own.http.headers["X-Request-ID"] = "not status=200"
    replies += [own.chat("four"), own.chat(method="Ysolde")]
    monkeypatch.setattr(own.service.runtime, "search", lambda _: 1 / 0)
    replies += [own.post("/v1/search", query=QUESTION)]
    own.http.get("/live")
    own.send("/v1/search", {"query": QUESTION}, withheld=1).close()

    def lines():
        return [record for record in caplog.records if record.msg == "request"]

    eventually(lambda: len(lines()) == 6)
    first, *_ = logged = [json.loads(LOG_FORMATS["json"].format(record)) for record in lines()]
    ids = [reply.headers["X-Request-ID"] for reply in replies]
    assert [line["id"] for line in logged[:5]] == ids
    assert (ids[1], {len(name) for name in ids[2:]}) == ("trace-7", {32})
    assert [(line["tenant"], line["route"], line["status"]) for line in logged] == [
        ("two", "POST /v1/chat/completions", 200),
        ("one", "DELETE /v1/documents/{name}", 404),
        (None, "POST -", 401),
        ("one", "POST /v1/chat/completions", 400),
        ("one", "POST /v1/search", 500),
        ("one", "POST -", 499),
    ]
    expected = {"method": "qcfuse", "ratio": 0.25, "completion_tokens": 3, "chunk_hits": 0, "chunk_misses": 2}
    assert first.items() >= expected.items()
    assert first["queue_ms"] <= first["ttft_ms"] <= first["total_ms"] and first["prompt_tokens"] > 60
    text = [LOG_FORMATS["text"].format(record) for record in lines()]
    assert text[1].startswith(
        'Info: request id=trace-7 tenant=one route="DELETE /v1/documents/{name}" status=404'
    )
    assert not any(word in f"{text}{logged}" for word in ("Ysolde", "ferry", "key-"))


def test_a_files_name_cannot_forge_a_line(cli, tiny, store, tmp_path, caplog):
    forged = "a\nError: forged"
    (folder := tmp_path / "docs").mkdir()
    (folder / f"{forged}.txt").write_text(A)
    (folder / f"{forged}.pdf").write_text(A)
    common = ["--store", store, "--tenant", forged]
    asked = cli("ask", QUESTION, "--docs", folder, "--model", tiny(), "--max-tokens", 1, *common)[1]
    outputs = [asked, cli("search", QUESTION, *common)[1], cli("store", "info", "--store", store)[1]]
    outputs += [cli("precompute", folder / forged)[2], LOG_FORMATS["text"].format(caplog.records[-1])]
    for output in outputs:
        assert (r"a\nError: forged" in output, forged in output) == (True, False), output


def test_metadata_from_before_the_depth_limit_is_served_and_new_files_keep_to_it(own, cli, store, tmp_path):
    deep = nested(500)
    own.service.runtime.corpus.put("one", [(Document("old", None, ""), [Passage(B, metadata=deep)])])
    expected = {**deep, "document": "old"}
    assert own.chat().json()["qcfuse"]["sources"][0]["metadata"] == expected
    assert own.chat(stream=True, template="numbered").text.count('"a"') == 500
    assert own.post("/v1/search", query=QUESTION).json()["data"][0]["metadata"] == expected
    common = [QUESTION, "--store", store, "--tenant", "one", "--json"]
    assert cli("search", *common)[1][0]["metadata"] == expected
    assert cli("ask", "--max-tokens", 1, *common)[1]["sources"][0]["metadata"] == expected
    (file := tmp_path / "deep.jsonl").write_text(json.dumps({"text": A, "metadata": deep}))
    assert "limit of 64" in own.service.runtime.add([file], "one").skipped[str(file)]


def test_every_option_of_serve_can_come_from_the_environment(monkeypatch, tmp_path):
    command = typer.main.get_command(app).commands["serve"]
    (plugin := tmp_path / "mine.py").touch()
    numbers = dict.fromkeys(["port", "max_running", "max_queue"], 7)
    numbers |= dict.fromkeys(["client_timeout", "audit_rate", "audit_tolerance", "shadow"], 0.5)
    numbers |= dict.fromkeys(["ratio", "min_ratio", "max_ratio"], 0.25)
    for parameter in command.params:
        monkeypatch.setenv(f"QCFUSE_{parameter.name.upper()}", str(numbers.get(parameter.name, plugin)))
    given = command.make_context("serve", []).params
    del given["plugins"]  # They stay in their variable, where the registry looks.
    assert {name: value for name, value in given.items() if "mine.py" not in str(value)} == numbers
    assert command.make_context("serve", ["--port", "9"]).params["port"] == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--audit-rate", 2], "--audit-rate is 2"),
        (["--audit-tolerance", 0.1], "needs audits"),
        (["--audit-rate", 1, "--audit-tolerance", 0], "--audit-tolerance is 0"),
        (["--min-ratio", 0.5, "--max-ratio", 0.4], "--max-ratio is 0.4"),
        (["--client-timeout", "nan"], "--client-timeout is nan"),
        (["--log-level", "loud"], "no log level"),
        (["--log-format", "xml"], "no log format"),
        (["--method", "qcfuse:critical_layers=99"], "from 0 to 3"),
    ],
)
def test_a_bad_setting_stops_the_start(cli, tiny, store, arguments, message):
    status, _, errors = cli("serve", "--port", 0, "--store", store, "--model", tiny(), *arguments)
    assert (status, message in errors) == (2, True), errors


def test_the_next_start_clears_the_folder_of_a_killed_process_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (theirs := tmp_path / "qcfuse-notes").mkdir()
    with python(HOLDS_A_FOLDER, stdin=subprocess.PIPE) as process:
        left, living = process.stdout.readline().strip(), ScratchFolder()
        assert {*map(str, tmp_path.iterdir())} == {left, str(living.path), str(theirs)}
        process.kill()
    ScratchFolder().remove()
    assert {*tmp_path.iterdir()} == {living.path, theirs}


@pytest.mark.slow
def test_while_sglang_is_down_each_reply_says_what_happened(worker, tiny, store, monkeypatch):
    mark = uuid.uuid4().hex
    texts = [f"{mark} {text}" for text in (A, B, "New.", "Changed.")]
    with served(tiny(), store, worker) as own:

        def add(name, text):
            return own.post("/v1/documents", documents=[{"id": name, "text": f"{mark} {text}"}])

        assert [add("old", A).json()["encoded"], add("changed", B).json()["encoded"]] == [1, 1]
        with monkeypatch.context() as outage:
            outage.setattr(own.service.runtime.engine, "_url", f"http://127.0.0.1:{free_port()}")
            replies = [add("new", "New."), add("changed", "Changed."), own.http.delete("/v1/documents/old")]
            assert [(r.status_code, r.json()["warning"][:20]) for r in replies] == [
                (200, "The change was made.")
            ] * 3
            assert {d["id"] for d in own.http.get("/v1/documents").json()["data"]} == {"new", "changed"}
            assert own.post("/v1/forget", documents=[A]).status_code == own.chat().status_code == 503
            assert [own.http.get(path).status_code for path in ("/live", "/ready", "/health")] == [
                200,
                503,
                503,
            ]
    assert len(kv_files_of(worker.store, texts, "one")) == 2
    with served(tiny(), store, worker):
        assert kv_files_of(worker.store, texts, "one") == [], "the next start removes the KV that stayed"


@pytest.mark.slow
@pytest.mark.xdist_group("worker")
def test_the_service_exits_with_an_error_when_its_sglang_is_killed(cli, tiny, store, monkeypatch):
    def kill_then_run(app, listener):
        assert not left.exists(), "starting SGLang clears what a killed service left"
        os.kill(app.state.service.runtime.engine._launched.process.pid, signal.SIGKILL)
        run(app, listener)

    with python(HOLDS_A_FOLDER, stdin=subprocess.PIPE) as process:
        left = Path(process.stdout.readline().strip())
        assert left.is_dir()
        process.kill()
    monkeypatch.setattr("qcfuse.server.app.run", kill_then_run)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    arguments = ["--port", 0, "--store", store, "--model", tiny(), "--device", "cpu", "--dtype", "float32"]
    with preloaded():
        status, _, errors = cli("serve", "--engine", "sglang", *arguments)
    assert (status, "The SGLang that QCFuse started was killed by signal 9" in errors) == (2, True), errors


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(own, tmp_path):
    own.post("/v1/documents", documents=[A, B])
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{own.http.base_url}/openapi.json"]
    command += ["--header", "Authorization: Bearer key-one", "--checks", "not_a_server_error", "--seed", "1"]
    command += ["--phases", "fuzzing", "--max-examples", "10"]
    environment = {**os.environ, "SCHEMATHESIS_HOOKS": str(ROOT / "tests" / "fixtures" / "fuzzing.py")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert own.total("requests_total") > 50 and own.total("ttft_seconds_count") > 0


@pytest.mark.sglang
def test_the_benchmarks_of_uploads_and_audits_run(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qcfuse_eval.bench.upload._LONGEST_PAUSE_S", 0.2)
    common = ["--model", tiny(), "--device", "cpu", "--json"]
    with preloaded():
        phases = cli("bench", "upload", "--chats", 2, *common)[1]["phases"]
    assert [row["phase"] for row in phases] == ["idle", "embedding", "computing KV", "clients left"]
    result = cli("bench", "audit", "--limit", 1, "--block", 2, "--audit-rate", 0.5, "--pause", 0, *common)[1]
    assert ([side["requests"] for side in result["sides"]], result["audits"]) == ([4, 4], 2)
