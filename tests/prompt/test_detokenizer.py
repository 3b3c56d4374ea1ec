import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from helpers import QUESTION, A
from qcfuse.models.spec import ModelSpec
from qcfuse.outputs import TokenOutput
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.detokenizer import Detokenizer
from qcfuse.server.chat_reply import Logprobs
from tiny import CHATML, save_model


@pytest.fixture(scope="module")
def run(tiny):
    tokenizer = PromptBuilder(ModelSpec.find(str(tiny("qwen3")))).tokenizer

    def run(output, prompt="assistant\n", stop=()):
        detokenizer, pieces = Detokenizer(tokenizer, tokenizer.encode(prompt).ids, stop), []
        for token in tokenizer.encode(output).ids:
            if not detokenizer.stopped:
                pieces.append(detokenizer.push(token))
        pieces.append(detokenizer.flush())
        text, reasoning = ("".join(piece[part] for piece in pieces) for part in (0, 1))
        assert (text, reasoning) == (detokenizer.text, detokenizer.reasoning)
        return reasoning, text

    return run


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        ("assistant\n", "<think>\nThe tern.</think>\n\nYsolde", ("The tern.", "Ysolde")),
        ("assistant\n<think>\n", "The tern.</think>\n\nYsolde", ("The tern.", "Ysolde")),
        ("assistant\n<think>\n\n</think>\n\n", "Ysolde", ("", "Ysolde")),
        ("assistant\n", "<think>\nCut sho", ("Cut sho", "")),
        ("assistant\n", "Write <think> and </think>.", ("", "Write <think> and </think>.")),
        ("assistant\n", " Fähre 渡轮 ⛴", ("", " Fähre 渡轮 ⛴")),
    ],
)
def test_thinking_is_kept_apart_from_the_answer(run, prompt, output, expected):
    assert run(output, prompt) == expected


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["rry sai"], "The fe"),
        (["noon", "ferry"], "The "),
        (["at noon!"], "The ferry sails at noon"),
        (["T"], ""),
    ],
)
def test_a_stop_string_may_span_tokens_and_does_not_cut_thinking(run, stop, expected):
    assert run("<think>The ferry sails.</think>The ferry sails at noon", stop=stop) == (
        "The ferry sails.",
        expected,
    )


def test_an_answer_carries_the_thinking_that_its_template_opened(open_rag, tmp_path):
    folder = save_model(tmp_path / "thinker", "qwen3")
    (folder / "chat_template.jinja").write_text(CHATML + "<think>")
    stream = open_rag(folder).stream(QUESTION, passages=[A], max_tokens=5)
    assert list(stream) == []
    assert (stream.answer.text, bool(stream.answer.reasoning)) == ("", True)


@pytest.mark.parametrize(
    ("marks", "written"),
    [
        (["<|channel>", "<channel|>"], "<|channel>The tern.<channel|>Ysolde"),
        (
            ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"],
            "<|channel|>analysis<|message|>The tern.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Ysolde",
        ),
    ],
    ids=["Gemma 4", "gpt-oss"],
)
def test_thinking_in_a_channel_is_kept_apart_and_is_not_listed(marks, written):
    tokenizer = Tokenizer(
        models.BPE({character: at for at, character in enumerate(pre_tokenizers.ByteLevel.alphabet())}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(marks)
    detokenizer = Detokenizer(tokenizer, [])
    events = [
        (detokenizer.push(token), TokenOutput(token, False, -1.0)) for token in tokenizer.encode(written).ids
    ]
    listed = Logprobs(tokenizer, 0).for_chat([*events, (detokenizer.flush(), None)])["content"]
    assert (detokenizer.reasoning, detokenizer.text) == ("The tern.", "Ysolde")
    assert "".join(entry["token"] for entry in listed) == "Ysolde"
