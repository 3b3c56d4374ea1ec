import pytest

from helpers import QUESTION, A
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.detokenizer import Detokenizer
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
