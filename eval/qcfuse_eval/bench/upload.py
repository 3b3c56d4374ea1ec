"""One tenant's short chats, while another tenant uploads a large document."""

import json
import random
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from select import select
from statistics import median
from typing import Annotated

import httpx
from typer import Option

from qcfuse.config import check_number, parse_size
from qcfuse.errors import EngineError
from qcfuse.server.schemas import MAX_PASSAGES
from qcfuse_eval.bench.harness import AnyEngine, Report, user_message
from qcfuse_eval.bench.inputs import corpus_words, random_prose
from qcfuse_eval.bench.servers import local_service
from qcfuse_eval.tables import table

_CHATTING = {"Authorization": "Bearer chatting"}
_UPLOADING = {"Authorization": "Bearer uploading", "Content-Type": "application/json"}
_CHUNK_CHARACTERS = 1000
_LONGEST_PAUSE_S = 2.0


def measure(
    target: AnyEngine,
    scratch: Path,
    size: Annotated[str, Option("--size", metavar="SIZE", help="The uploaded document's text.")] = "3MB",
    chats: Annotated[int, Option(min=1, help="Chats in each phase.")] = 10,
) -> Report:
    """Send `chats` chats in each phase, at random moments. The uploader disconnects once they are done."""
    check_number(characters := parse_size(size, "size"), "size", 1, 15 * 10**6)
    keys = scratch / "keys.json"
    keys.write_text(json.dumps({name: name for name in ("chatting", "uploading")}))
    draw, words = random.Random(0), corpus_words()
    with (
        local_service([*target.arguments, "--store", scratch / "store", "--api-keys", keys]) as url,
        httpx.Client(base_url=url, headers=_CHATTING, timeout=None, trust_env=False) as http,
    ):

        def chat() -> float:
            time.sleep(draw.uniform(0, _LONGEST_PAUSE_S))
            body = {"messages": [user_message(random_prose(words, draw, 60))], "max_tokens": 1}
            return (
                1000 * http.post("/v1/chat/completions", json=body).raise_for_status().elapsed.total_seconds()
            )

        def during(route: str, texts: list[str]) -> list[float]:
            times: list[float] = []
            with closing(HTTPConnection(url.removeprefix("http://"))) as upload:
                upload.request("POST", route, json.dumps({"documents": texts}), _UPLOADING)
                while len(times) < chats:
                    ms = chat()
                    if select([upload.sock], [], [], 0)[0]:  # The upload ended, so that chat does not count.
                        if (reply := upload.getresponse()).status != httpx.codes.OK:
                            raise EngineError(f"The upload failed: {reply.read().decode()}")
                        break
                    times.append(ms)
            return times

        chat()
        phases = {
            "idle": [chat() for _ in range(chats)],
            "embedding": during("/v1/documents", [random_prose(words, draw, characters)]),
            # An upload's last phase, which would otherwise be minutes away.
            "computing KV": during(
                "/v1/precompute", [random_prose(words, draw, _CHUNK_CHARACTERS) for _ in range(MAX_PASSAGES)]
            ),
            "clients left": [chat() for _ in range(chats)],
        }
        model = http.get("/v1/models").json()["data"][0]["id"]
    rows = [
        {"phase": phase, "chats": len(times), "median_ms": median(times), "worst_ms": max(times)}
        for phase, times in phases.items()
        if times
    ]
    columns = {"phase": "{}", "chats": "{:d}", "median TTFT, ms": "{:,.0f}", "worst, ms": "{:,.0f}"}
    title = f"{model}: short chats during another tenant's upload of {characters / 1e6:g} MB"
    result = {"model": model, "bytes": characters, "phases": rows}
    return Report(result, f"{title}\n\n{table(columns, map(dict.values, rows))}")
