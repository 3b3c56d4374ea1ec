"""The demo's routes, with no browser: removal, what a prompt teaches, and cancelling."""

import base64
import json
import threading
from contextlib import closing

import httpx
import pytest
from torch.nn.modules import module

from helpers import kv_files
from qcfuse.config import Settings
from qcfuse.store.folder import StoreFolder
from qcfuse_demo.app import create_demo, start_service
from servers import eventually, serving

METHOD = {"method": "qcfuse", "ratio": 0.2}
LAW = "Zorblax law says that every ferry must carry two lamps, three oars and a bell of brass at all times."
PIERS = " ".join(f"Tolliver pier {number} is closed today." for number in range(8))
GATES = " ".join(f"Quillon gate {number} shuts at dusk." for number in range(8))


class Demo:
    def __init__(self, service, url):
        self.runtime, self.url = service.runtime, f"{url}/demo"

    def post(self, route, **body):
        """The last line of the reply."""
        return json.loads(httpx.post(f"{self.url}/{route}", json=body, timeout=60).text.splitlines()[-1])

    def add(self, name, text):
        self.post("documents", name=name, content=base64.b64encode(text.encode()).decode())

    def paste(self, text, start="Read this."):
        return self.post("find", prompt=f"Which is first, {start}?\n\n{text}", **METHOD)["lesson"]

    def learned(self):
        return {own.id: own.text for own in self.runtime.finder.learned("default")}


@pytest.fixture
def demo(tiny, store, request, monkeypatch):
    monkeypatch.setattr("qcfuse_demo.finding.MAX_TOKENS", 1)
    settings = Settings(str(tiny())).overridden(**getattr(request, "param", {}))
    with (
        closing(start_service(StoreFolder(store), settings, "cpu", samples=False)) as service,
        serving(create_demo(service)) as url,
    ):
        yield Demo(service, url)


def test_no_route_puts_back_a_chunk_that_another_page_has_removed(demo, store):
    demo.add("law.txt", LAW)
    assert demo.post("precompute", question="Why?", passages=[LAW], **METHOD) == {}
    assert demo.post("remove", id="law.txt")["deleted"]
    for route in ("run", "precompute", "attention"):
        reply = demo.post(route, question="Why?", passages=[LAW], **METHOD)
        assert reply["error"]["message"].startswith("Passage 1 is no longer in the store")
    assert (kv_files(store), demo.runtime.remover.index.passage_ids()) == ([], set())


def test_a_chunk_that_is_removed_while_it_waits_for_its_turn_is_not_put_back(demo, store, monkeypatch):
    demo.add("law.txt", LAW)
    precompute = demo.runtime.precompute
    monkeypatch.setattr(
        demo.runtime,
        "precompute",
        lambda *a: (demo.runtime.corpus.remove("default", ["law.txt"]), precompute(*a)),
    )
    demo.post("precompute", question="Why?", passages=[LAW], **METHOD)
    assert (kv_files(store), demo.runtime.remover.index.passage_ids()) == ([], set())


def test_a_prompt_says_what_it_taught_or_why_it_taught_nothing(demo):
    assert "has come only once" in demo.paste(PIERS)
    assert "the same prompt counts only once" in demo.paste(PIERS)
    assert ("was learned, and will" in demo.paste(PIERS, "Some notes:"), len(demo.learned())) == (True, 1)
    demo.paste("Oars are blue.")
    assert "20 tokens in a row must come twice" in demo.paste("Oars are blue.", "Some notes:")
    asked = " ".join(f"Is buoy {number} red or green?" for number in range(8))
    demo.paste(asked)
    assert "were taken for instructions or for the user's own words" in demo.paste(asked, "Some notes:")
    assert "with the method full" in demo.post("find", prompt=GATES, method="full", ratio=1)["lesson"]


@pytest.mark.parametrize("demo", [{"learned_ttl": 0}], indirect=True)
def test_a_prompt_says_when_learning_is_off(demo):
    assert demo.paste(PIERS) == "Nothing is learned, since --learned-ttl is 0."


@pytest.mark.parametrize("is_document", [False, True])
def test_a_removal_resets_the_learning_of_its_own_text_and_of_no_other(demo, is_document):
    if is_document:
        demo.add("piers.txt", PIERS)
    for text, start in ((PIERS, "Read this."), (PIERS, "Some notes:"), (GATES, "Read this.")):
        demo.paste(text, start)
    demo.post("remove", id="piers.txt") if is_document else demo.post("unlearn", ids=[*demo.learned()])
    assert "has come only once" in demo.paste(PIERS, "Once more:")
    demo.paste(GATES, "Once more:")
    assert ["Quillon gate 5" in text for text in demo.learned().values()] == [True]


def test_a_removal_here_does_not_teach_again_what_was_removed_elsewhere(demo):
    demo.add("law.txt", LAW)
    for start in ("Read this.", "Some notes:"):
        demo.paste(PIERS, start)
    demo.runtime.finder.unlearn([*demo.learned()], "default")
    demo.post("remove", id="law.txt")
    assert ("has come only once" in demo.paste(PIERS, "Once more:"), demo.learned()) == (True, {})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("run", {"question": "Why?", "passages": [LAW], "method": "full", "ratio": 1}),
        ("run", {"question": "Why?", "passages": [LAW], **METHOD}),
        ("precompute", {"question": "Why?", "passages": [LAW], "method": "reuse", "ratio": 0}),
        ("find", {"prompt": PIERS, **METHOD}),
        ("documents", {"name": "piers.txt", "content": base64.b64encode(PIERS.encode()).decode()}),
    ],
)
def test_cancelling_stops_the_model_within_its_pass(demo, route, body):
    demo.add("law.txt", LAW)
    begun, ran = threading.Event(), []

    def hold_the_first_layer(layer, *_):
        """Until the server has seen the page leave, which is when it adds a hook of its own."""
        if not begun.is_set():
            begun.set()
            eventually(lambda: module._global_forward_pre_hooks)
        ran.append(layer)

    with module.register_module_forward_hook(hold_the_first_layer):
        with httpx.Client() as page, pytest.raises(httpx.ReadTimeout):
            page.post(f"{demo.url}/{route}", json=body, timeout=0.5)
        assert begun.wait(30)
        eventually(lambda: ran and not module._global_forward_pre_hooks)
    assert len(ran) == 1
    assert [own.id for own in demo.runtime.corpus.catalogue.documents("default")] == ["law.txt"]
    assert demo.post("run", question="Why?", passages=[LAW], **METHOD)["stats"]["chunk_hits"] == 1
