"""One tenant's short chats, while another tenant uploads a large document."""

import json
import random
import time
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from select import select
from statistics import median
from typing import Any

import httpx

from qcfuse.errors import EngineError
from qcfuse_eval.bench.indexing import corpus_words, prose
from qcfuse_eval.bench.local_service import local_service
from qcfuse_eval.report import table

Json = dict[str, Any]

_CHATTING, _UPLOADING = ({"Authorization": f"Bearer {name}"} for name in ("chatting", "uploading"))
_LONGEST_PAUSE_S = 2.0


def measure_upload(scratch: Path, arguments: Sequence[object], size: int, chats: int) -> Json:
    """Chats come at random moments: while the upload is embedded, and `chats` in each other phase."""
    keys = scratch / "keys.json"
    keys.write_text(json.dumps({name: name for name in ("chatting", "uploading")}))
    draw, words = random.Random(0), corpus_words()
    phases: dict[str, list[float]] = {"idle": [], "embedding": [], "computing KV": [], "client left": []}
    with (
        local_service([*arguments, "--store", scratch / "store", "--api-keys", keys]) as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):

        def chat() -> float:
            time.sleep(draw.uniform(0, _LONGEST_PAUSE_S))
            body = {"messages": [{"role": "user", "content": prose(words, draw, 60)}], "max_tokens": 1}
            reply = http.post("/v1/chat/completions", json=body, headers=_CHATTING).raise_for_status()
            return 1000 * reply.elapsed.total_seconds()

        def stored() -> int:
            return len(http.get("/v1/documents", headers=_UPLOADING).raise_for_status().json()["data"])

        http.post("/v1/documents", json={"documents": ["This loads the embedder."]}, headers=_UPLOADING)
        chat()
        phases["idle"] = [chat() for _ in range(chats)]
        with closing(HTTPConnection(url.removeprefix("http://"))) as upload:

            def running() -> bool:
                return not select([upload.sock], [], [], 0)[0]

            body = json.dumps({"documents": [prose(words, draw, size)]})
            upload.request("POST", "/v1/documents", body, {**_UPLOADING, "Content-Type": "application/json"})
            while running() and stored() == 1:
                phases["embedding"].append(chat())
            while running() and len(phases["computing KV"]) < chats:
                phases["computing KV"].append(chat())
            if not running() and (reply := upload.getresponse()).status != httpx.codes.OK:
                raise EngineError(f"The upload failed: {reply.read().decode()}")
        phases["client left"] = [chat() for _ in range(chats)]
        model = http.get("/v1/models", headers=_CHATTING).json()["data"][0]["id"]
    rows = [
        {"phase": phase, "chats": len(times), "median_ms": median(times), "worst_ms": max(times)}
        for phase, times in phases.items()
        if times
    ]
    return {"model": model, "bytes": size, "phases": rows}


def describe(result: Json) -> str:
    columns = {"phase": "{}", "chats": "{:d}", "median TTFT, ms": "{:,.0f}", "worst, ms": "{:,.0f}"}
    title = f"{result['model']}: short chats during another tenant's upload of {result['bytes'] / 1e6:g} MB"
    return f"{title}\n\n{table(columns, [list(row.values()) for row in result['phases']])}"
