"""The web demo, and its sample corpus about an invented ferry cooperative. Internal to QCFuse.

app.py adds the page to the service, with the routes in asking.py, finding.py and library.py. events.py
streams their replies, interrupting.py cancels their work, and pasted.py remembers pasted prompts.
"""

from pathlib import Path

CORPUS = Path(__file__).parent / "corpus"
QUESTIONS = Path(__file__).parent / "questions.json"
