"""Replicas agree on what is gone, whatever the order of learning, forgetting, pauses and restarts."""

# ruff: noqa: F811 (the imported fixture)

import random
import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import pytest

from finding.test_finding import TEXTS, numbered, user
from qcfuse.config import Settings
from qcfuse.finding.finder import Finder
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.store.folder import StoreFolder
from qcfuse.store.removal import PassageRemover
from qcfuse.store.shared import connection, exchange, redis_state
from qcfuse.types import Passage
from servers import eventually
from store.test_shared import pytestmark, server  # noqa: F401

P, Q, R = TEXTS[:3]


class Replica:
    """All of a replica but its model. It talks to the server only when it is asked something."""

    def __init__(self, path, url, prompts, stack):
        self.folder, self._prompts = StoreFolder(path), prompts
        self.folder.save(Settings(shared_store=url))
        self.remover = stack.enter_context(closing(PassageRemover(self.folder)))
        self.finder = stack.enter_context(closing(Finder(self.folder, prompts, self.remover)))

    def exchange(self):
        """Until it has reached the server, which must be running."""
        own = self.remover._exchange

        def works():
            was_up = own._connection._is_up
            own.run()
            return was_up and own._connection._is_up

        eventually(works)

    def _send(self, content, tenant):
        prompt = self._prompts.build(content, (), {})
        return self.finder.find(prompt, tenant, "", lambda _: None, wait=True)

    def learn(self, text, tenant="one"):
        for question in ("Who is it?", "And where?"):
            self._send([user(f"{question}\n{text}")], tenant)
        self.finder.finish(tenant)
        assert self.finds(text, tenant)

    def precompute(self, text, tenant="one"):
        self.finder.add([self._prompts.chunk(Passage(text), tenant)], tenant, "")

    def forget(self, text, tenant="one"):
        self.finder.forget([Passage(text)], tenant)

    def finds(self, text, tenant="one"):
        """Looking teaches it nothing."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.finder._learner, "add", lambda *_: None)
            return bool(self._send(numbered([text]), tenant).spans)


@pytest.fixture(scope="module")
def prompts(tiny):
    return PromptBuilder(ModelSpec.find(str(tiny())))


@pytest.fixture
def replica(server, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "_ROUND_S", 3600)
    monkeypatch.setattr(connection, "_RETRY_S", 0.005)
    monkeypatch.setattr(connection, "_SLOW_S", 10)
    with ExitStack() as stack:
        yield lambda name, prompts=prompts: Replica(tmp_path / name, server.url, prompts, stack)


def settle(*replicas):
    for own in replicas * 2:
        own.exchange()


def test_text_learned_in_an_outage_stays_gone_after_a_pause_and_an_empty_restart(replica, server):
    a, b = replica("a"), replica("b")
    server.kill()
    b.learn(P)
    server.start()
    a.exchange()
    a.forget(P)
    server.restart()
    settle(a, b)
    assert (a.finds(P), b.finds(P), server.keys("known")) == (False, False, [])


def test_a_third_replica_passes_a_removal_on_to_a_server_that_was_rolled_back(replica, server):
    a, b, c = map(replica, "abc")
    for text in (P, Q):
        a.learn(text)
    settle(a, b, c)
    server.client.save()
    a.forget(P)
    c.exchange()
    server.restart()
    settle(b, c)
    assert [(own.finds(P), own.finds(Q)) for own in (b, c, replica("new"))] == [(False, True)] * 3


def test_a_replica_that_never_had_a_passage_still_removes_it_from_the_others(replica, server):
    (a := replica("a")).learn(P)
    a.exchange()
    server.client.delete(*server.keys("known"))  # As a full server evicts it.
    replica("new").forget(P)
    a.exchange()
    assert not a.finds(P)


def test_copies_of_one_store_forget_as_two_replicas(replica, server, tmp_path):
    (a := replica("a")).forget("Some other text.")
    for text in (P, Q, R):
        a.learn(text)
    a.exchange()
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    copy = replica("copy")
    server.kill()
    a.forget(P)
    copy.forget(Q)
    server.start()
    settle(a, copy)
    assert [[own.finds(text) for text in (P, Q, R)] for own in (a, copy)] == [[False, False, True]] * 2


def test_forgetting_reaches_what_a_model_with_another_tokenizer_has_learned(replica, prompts, monkeypatch):
    other = PromptBuilder.__new__(PromptBuilder)
    vars(other).update(vars(prompts), vocabulary="another")
    a, b = replica("a"), replica("b", other)
    b.learn(P)
    b.learn(P, "two")
    settle(a, b)
    a.forget(P)
    b.exchange()
    assert (b.finds(P), b.finds(P, "two")) == (False, True)


@pytest.mark.parametrize("how", ["precompute", "learn"])
def test_text_that_was_added_after_its_removal_outlives_an_empty_restart(replica, server, how):
    a, b = replica("a"), replica("b")
    a.precompute(P)
    a.forget(P)
    b.exchange()
    getattr(b, how)(P)
    server.restart()
    settle(a, b)
    assert b.finds(P)


def test_a_replica_that_was_cut_off_expires_nothing_that_the_others_use(replica, server, monkeypatch):
    a, b = replica("a"), replica("b")
    a.learn(P)
    settle(a, b)
    server.kill()
    later = a.remover.now() + a.folder.settings.learned_ttl + 1
    b.remover.touch(b.remover.index.passage_ids(), later)
    monkeypatch.setattr(a.remover, "now", lambda: later)
    a.remover.expire()
    assert not a.finds(P)
    server.start()
    settle(a, b)
    assert (a.finds(P), b.finds(P)) == (True, True)


def test_a_passage_that_arrives_during_a_removal_does_not_slip_past_it(replica):
    a, b = replica("a"), replica("b")
    removal = a.remover.begin("one")
    b.learn(P)
    settle(b, a)
    a.remover.finish(removal, ())
    b.exchange()
    assert (a.finds(P), b.finds(P)) == (False, False)


@dataclass
class Cluster:
    """What must hold, from who can have heard of which removal. The last side is the server."""

    heard: list[set] = field(default_factory=lambda: [set(), set(), set(), set()])
    removals: list = field(default_factory=list)
    """Each has its passage, and the passages that it could look into."""
    learned: list = field(default_factory=list)
    """Each has its passage, and the removals that its replica had heard of."""
    precomputed: dict = field(default_factory=dict)
    """By replica and passage, how many removals there had been anywhere."""

    def exchange(self, at):
        self.heard[at] |= self.heard[-1]
        self.heard[-1] |= self.heard[at]

    def may_find(self, at, passage):
        against = {n for n in self.heard[at] if self.removals[n][0] == passage}
        if max(against, default=-1) < self.precomputed.get((at, passage), -1):
            return True
        lessons = [heard for own, heard in self.learned if own == passage]
        return bool(lessons) and against <= set().union(*lessons)

    def must_find(self, at, passage):
        """Once all have heard of everything."""
        since = self.precomputed.get((at, passage))
        if since is not None and all(own != passage for own, _ in self.removals[since:]):
            return True
        return any(
            all(
                n in heard or own[1] != passage[1] or (own != passage and passage in checked)
                for n, (own, checked) in enumerate(self.removals)
            )
            for own, heard in self.learned
            if own == passage
        )


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_random_histories_never_bring_removed_text_back_or_hide_live_text(replica, server, monkeypatch, seed):
    """A replica is paused for as long as it is not drawn."""
    monkeypatch.setattr(redis_state, "_MAX_LOGGED", 3)
    draw, cluster, replicas = random.Random(seed), Cluster(), list(map(replica, "abc"))
    passages, is_up, saved = [(text, tenant) for text in TEXTS[:4] for tenant in ("one", "two")], True, set()

    def exchange(at):
        if is_up:
            replicas[at].exchange()
            cluster.exchange(at)

    def restart():
        server.restart()
        cluster.heard[-1] = set(saved)

    for step in range(1, 121):
        at, passage = draw.randrange(3), draw.choice(passages)
        own = replicas[at]
        actions = {"learn": 7, "precompute": 1, "forget": 3, "exchange": 4, "stop": 1, "empty": 2, "save": 1}
        (action,) = draw.choices(list(actions), list(actions.values()))
        if action == "learn" and not own.finds(*passage):
            own.learn(*passage)
            cluster.learned.append((passage, set(cluster.heard[at])))
        elif action == "precompute":
            exchange(at)
            own.precompute(*passage)
            cluster.precomputed[at, passage] = len(cluster.removals)
        elif action == "forget":
            exchange(at)
            checked = {p for p in passages if p[0] in {k.text for k in own.finder.learned(p[1])}}
            own.forget(*passage)
            assert own.remover.is_unshared() != is_up
            cluster.heard[at].add(len(cluster.removals))
            cluster.removals.append((passage, checked))
            exchange(at)
        elif action == "exchange":
            exchange(at)
        elif action == "stop":
            server.kill() if is_up else restart()
            is_up = not is_up
        elif action == "empty":
            server.snapshot.unlink(missing_ok=True)
            is_up, saved = True, set()
            restart()
        elif action == "save" and is_up:
            server.client.save()
            saved = set(cluster.heard[-1])
        assert [p for p in passages if own.finds(*p) and not cluster.may_find(at, p)] == [], (step, action)
        if step % 30 == 0:
            if not is_up:
                restart()
            is_up = True
            for at in draw.sample(range(3), 3) * 2:
                exchange(at)
            for at, own in enumerate(replicas):
                found = {p for p in passages if own.finds(*p)}
                assert {p for p in passages if cluster.must_find(at, p)} <= found, step
                assert all(cluster.may_find(at, p) for p in found), step
            held = [{known.passage_id for known in own.remover.index.learned()} for own in replicas]
            assert held == [redis_state.passage_ids(server.client)] * 3
