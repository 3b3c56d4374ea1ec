"""The web demo, and its sample corpus about an invented ferry cooperative. Internal to QCFuse."""

from pathlib import Path

CORPUS = Path(__file__).parent / "corpus"
QUESTIONS = Path(__file__).parent / "questions.json"
