import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_api

from qcfuse.errors import ModelError
from qcfuse.models.spec import download

NAMED, HELD = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "merges.txt": b"a b"}


def blob_id(body):
    """Git's hash of a file, which the hub gives as its ETag."""
    return hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()


class StaleMirror(BaseHTTPRequestHandler):
    """Has the model `own/model` at one commit, and says that it is at another."""

    def do_GET(self):
        listing = [{"type": "file", "path": n, "oid": blob_id(b), "size": len(b)} for n, b in FILES.items()]
        pages = {
            "/api/models/own/model/revision/main": json.dumps({"id": "own/model", "sha": NAMED}).encode(),
            f"/api/models/own/model/tree/{HELD}": json.dumps(listing).encode(),
            **{f"/own/model/resolve/{at}/{n}": body for n, body in FILES.items() for at in ("main", HELD)},
        }
        body = pages.get(self.path.partition("?")[0])
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        if body:
            self.send_header("X-Repo-Commit", HELD)
            self.send_header("ETag", blob_id(body))
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def _mirror(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), StaleMirror) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        server.shutdown()


@pytest.mark.usefixtures("_mirror")
def test_a_mirror_that_names_a_commit_it_lacks_supplies_the_one_it_has(caplog):
    folder = download("own/model", ["*.json", "merges.txt"])
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
    assert f"Using commit {HELD}" in caplog.text
    with pytest.raises(ModelError, match="did not supply"):
        download("own/other", ["*.json"])
