"""The requests that `qcfuse estimate` finds in each kind of log."""

import json

import pytest

from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.server.service import Defaults
from qcfuse_eval.estimating.log import BadLines, read_log

ASKED = "When does the ferry leave?"
CHAT = {"model": "m", "messages": [{"role": "user", "content": ASKED}]}
GATEWAY = {"call_type": "acompletion", "status": "success", "cache_hit": False, "startTime": 1.78e9, **CHAT}
GATEWAY |= {"id": "r0", "response": {"choices": []}, "model_parameters": {"temperature": 0}, "metadata": {}}


@pytest.fixture(scope="module")
def prompts(tiny):
    return PromptBuilder(ModelSpec.find(str(tiny())))


@pytest.fixture
def read(prompts, tmp_path):
    """Gives each request's last text with its time, and the lines that were left out by their causes."""

    def read(*lines):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (path := tmp_path / "log.jsonl").write_text(text)
        logged = list(read_log(path, Defaults("find"), prompts, bad := BadLines()))
        texts = [query.raw or query.messages[-1]["content"] for _, _, query in logged]
        return texts, [time for _, time, _ in logged], bad.lines

    return read


@pytest.mark.parametrize(
    "line",
    [
        {"method": "POST", "url": "/v1/embeddings", "body": {"model": "e", "input": ASKED}},
        {"method": "POST", "url": "/v1/moderations", "body": {"input": ASKED}},
        {"method": "POST", "url": "/v1/images/generations", "body": {"prompt": ASKED}},
        {"model": "e", "input": ASKED, "encoding_format": "base64"},
        {"model": "text-embedding-3-small", "input": ASKED},
        {"model": "e", "input": [ASKED, ASKED]},
        GATEWAY | {"call_type": "aembedding"},
    ],
)
def test_a_request_for_no_generated_text_is_left_out_and_reported(read, line):
    texts, _, bad = read(line, {"url": "/v1/chat/completions?api-version=1", "body": CHAT})
    assert (texts, list(bad.values()), "embeddings" in next(iter(bad))) == ([ASKED], [[1]], True)


@pytest.mark.parametrize(
    "body",
    [
        {"input": ASKED, "text": {"verbosity": "low"}},
        {"input": ASKED, "truncation": "auto", "background": True, "reasoning": {"summary": "auto"}},
        CHAT | {"logit_bias": {"7": 1}, "min_p": 0.1, "ignore_eos": True, "temperature": 3, "n": 500},
        CHAT | {"response_format": {"type": "regex"}, "top_logprobs": 2},
        {"prompt": ASKED, "echo": True, "best_of": 3, "max_tokens": 0},
    ],
)
def test_an_option_that_leaves_the_prompt_unchanged_is_ignored(read, body):
    assert read({"custom_id": "a", "method": "POST", "body": body}) == ([ASKED], [None], {})


def test_an_option_that_changes_the_prompt_is_still_refused_and_each_prompt_of_a_batch_counts(read):
    texts, _, bad = read({"input": ASKED, "previous_response_id": "r"}, {"prompt": ["One", "Two"]})
    assert (texts, bad) == (["One", "Two"], {"`previous_response_id` is refused": [1]})


@pytest.mark.parametrize("spelled", [int, str])
@pytest.mark.parametrize("unit", [10**3, 10**6, 10**9])
def test_a_time_may_count_fine_parts_of_a_second(read, unit, spelled):
    times = [1_780_000_000, 1_780_000_002.5]
    lines = ({"timestamp": spelled(int(time * unit)), "prompt": ASKED} for time in times)
    assert read(*lines)[1:] == (pytest.approx(times, abs=1e-3), {})


def test_a_gateways_request_counts_once_and_only_if_it_reached_the_model(read):
    texts, times, bad = read(
        GATEWAY | {"id": "failed", "status": "failure"},
        GATEWAY,
        GATEWAY,
        GATEWAY | {"id": "cached", "cache_hit": True},
        GATEWAY | {"id": "hidden", "messages": [{"role": "user", "content": "redacted-by-litellm"}]},
        GATEWAY | {"id": "r1", "call_type": "atext_completion", "messages": "Once", "startTime": 1.78e9 + 60},
        {"request_id": "r2", "call_type": "acompletion", "cache_hit": "False", "messages": {}}
        | {"proxy_server_request": CHAT, "startTime": "2026-05-28T20:28:40Z"},
    )
    assert (texts, [time - 1.78e9 for time in times]) == ([ASKED, "Once", ASKED], [0, 60, 120])
    assert list(bad.values()) == [[1], [3], [4], [5]]


@pytest.mark.slow
@pytest.mark.sglang
@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("form", ["text", "json"])
def test_each_request_of_sglangs_own_log_counts_once(read, tmp_path, form, level):
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, EmbeddingRequest
    from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
    from sglang.srt.observability.request_logger import RequestLogger

    logger, long = RequestLogger(True, level, form, [str(tmp_path / "logs")]), "It's ' ... ' \"far\".\n" * 300
    converted = [GenerateReqInput(rid=f"c{n}", input_ids=[5, 6, 7], sampling_params={}) for n in range(2)]
    converted.append(EmbeddingReqInput(rid="e", text=ASKED, sampling_params={}))
    for request in (
        ChatCompletionRequest(**CHAT),
        ChatCompletionRequest(**CHAT),
        EmbeddingRequest(input=ASKED),
    ):
        logger.log_openai_received_request(request)
    native = [GenerateReqInput(rid=str(len(text)), text=text, sampling_params={}) for text in ("Once", long)]
    for request in (*converted, *native):
        logger.log_received_request(request)
    for request in (*native, *converted):
        logger.log_finished_request(request, {"text": "At noon.", "meta_info": {}})
    (log,) = (tmp_path / "logs").iterdir()
    texts, times, bad = read(log.read_text())
    assert (texts, None in times) == ([ASKED, ASKED, "Once", *[long] * (level == 3)], False)
    assert list(bad.values()) == [[3], *[[8]] * (level == 2)]
    assert level == 3 or "--log-requests-level 3" in list(bad)[1]
