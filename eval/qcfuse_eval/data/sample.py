"""Where the sample corpus is. It ships in the demo's folder, which is found without importing the demo."""

from importlib.util import find_spec
from pathlib import Path

_demo = find_spec("qcfuse_demo")
assert _demo and _demo.origin, "all four of QCFuse's packages are installed together"

CORPUS = Path(_demo.origin).with_name("corpus")
QUESTIONS = Path(_demo.origin).with_name("questions.json")
