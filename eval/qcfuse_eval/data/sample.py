"""Where the sample corpus is. It ships in the demo's folder, which is found without importing the demo."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_demo = find_spec("qcfuse_demo")
assert _demo and _demo.origin, "all four of QCFuse's packages are installed together"

CORPUS = Path(_demo.origin).with_name("corpus")
QUESTIONS = Path(_demo.origin).with_name("questions.json")


@cache
def sentence_runs(count: int) -> list[list[str]]:
    """Split the sample corpus into runs of `count` sentences."""
    text = " ".join(re.sub(r"(?m)^#.*", "", path.read_text("utf-8")) for path in sorted(CORPUS.glob("*.md")))
    sentences = re.split(r"(?<=[a-z]{2}\.) ", " ".join(text.split()))
    return [sentences[start : start + count] for start in range(0, len(sentences) - count + 1, count)]
