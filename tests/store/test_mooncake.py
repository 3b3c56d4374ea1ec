"""Replicas whose KV lies in a real Mooncake, with its tickets in a real Redis."""

# ruff: noqa: F811 (the imported fixture)

import random
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse import RequestError
from qcfuse.cache import mooncake
from qcfuse.engines.sglang.launch import free_port
from servers import eventually
from store.test_shared import GIVEN, pytestmark, server  # noqa: F401

theirs = pytest.importorskip("mooncake.store", exc_type=ImportError)
PROGRAMS = Path(theirs.__file__).parent


class Cluster:
    """A master, and one node that lends its memory."""

    def __init__(self):
        self.port = free_port()
        self.url = f"mooncake://127.0.0.1:{self.port}?local_hostname=127.0.0.1"

    def start(self):
        def listens():
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        options = ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}", "--metrics_host=127.0.0.1"]
        command = [PROGRAMS / "mooncake_master", *options, f"--metrics_port={free_port()}"]
        self.master = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        eventually(listens)
        self.node = theirs.MooncakeDistributedStore()
        address = f"127.0.0.1:{self.port}"
        assert self.node.setup("127.0.0.1", "P2PHANDSHAKE", 64 << 20, 16 << 20, "tcp", "", address) == 0

    def stop(self):
        self.master.send_signal(signal.SIGCONT)
        self.node.close()
        self.master.kill()
        self.master.wait()


@pytest.fixture
def cluster():
    (cluster := Cluster()).start()
    yield cluster
    cluster.stop()


@pytest.fixture
def replica(server, cluster, open_rag, tmp_path, monkeypatch):
    monkeypatch.setenv("QCFUSE_PLANNER", "off")
    monkeypatch.setattr(mooncake, "_PAUSE_S", 0.3)
    monkeypatch.setattr(mooncake, "_PIECE_BYTES", 1000)
    url = f"{server.url},{cluster.url}"
    return lambda name, url=url: open_rag(store=tmp_path / name, shared_store=url, prefix_budget=0)


def objects(server):
    return [mooncake._key(server.client.get(key)[8:]) for key in server.keys("kv")]


def test_a_new_replica_reads_from_mooncake_what_is_unreadable_without_its_ticket(
    replica,
    server,
    cluster,
    tmp_path,
):
    expected = (one := replica("one")).ask(QUESTION, **GIVEN)
    assert_same_distribution(answer := replica("two").ask(QUESTION, **GIVEN), expected, 0)
    assert answer.stats.tier_hits == {"shared": 3}
    files = {path.read_bytes() for path in kv_files(tmp_path / "one")}
    assert {path.read_bytes() for path in kv_files(tmp_path / "two")} == files
    held = [cluster.node.get(key) for key in objects(server)]
    assert sorted(map(len, held)) == sorted(map(len, files))
    assert not any(own[-16:] in hidden or own[8:24] in hidden for own in files for hidden in held)
    assert all(server.client.strlen(key) == 40 and server.client.ttl(key) > 0 for key in server.keys("kv"))
    one.forget([A, B])
    assert counts(replica("three").ask(QUESTION, **GIVEN)) == (1, 2)


def test_evicted_or_damaged_kv_is_a_miss_and_is_shared_again(replica, server, cluster):
    expected = replica("one").ask(QUESTION, **GIVEN)
    evicted, damaged, _ = objects(server)
    data = bytearray(cluster.node.get(damaged))
    data[-1000:] = bytes(1000)
    assert cluster.node.remove(evicted, True) == cluster.node.remove(damaged, True) == 0
    assert cluster.node.put(damaged, bytes(data)) == 0
    assert_same_distribution(answer := replica("two").ask(QUESTION, **GIVEN), expected)
    assert counts(answer) == (1, 2)
    assert counts(replica("three").ask(QUESTION, **GIVEN)) == (3, 0)


@pytest.mark.parametrize("late_read", [1, 3], ids=["its header", "a layer"])
def test_a_timeout_is_a_miss_and_leaves_the_entry_to_the_other_replicas(
    replica, server, monkeypatch, late_read
):
    monkeypatch.setattr(mooncake, "_PIECE_BYTES", 1 << 20)
    given = GIVEN | {"passages": [A * 9], "on_miss": "background"}
    replica("one").precompute(given["passages"])
    two, tickets = replica("two"), objects(server)
    two._runtime.engine.chunks.cache.flush().result()
    reads, cipher = iter(range(1, 10**6)), mooncake._cipher
    with monkeypatch.context() as slow:
        slow.setattr(mooncake, "_READ_S", 0.3)
        slow.setattr(
            mooncake, "_cipher", lambda *a: (time.sleep(0.5 * (next(reads) == late_read)), cipher(*a))[1]
        )
        assert counts(two.ask(QUESTION, **given)) == (0, 1)
        two.close()
    assert objects(server) == tickets
    assert replica("three").ask(QUESTION, **given).stats.tier_hits == {"shared": 1}


def test_a_replica_that_does_not_name_it_says_so(replica, server, caplog):
    replica("one").precompute([A, B, C])
    assert counts(replica("two", server.url).ask(QUESTION, **GIVEN)) == (0, 3)
    assert "is in Mooncake" in caplog.text and len(server.keys("kv")) == 3


def test_a_url_with_no_port_is_refused(server, open_rag):
    with pytest.raises(RequestError, match="mooncake://HOST:PORT"):
        open_rag(shared_store=f"{server.url},mooncake://127.0.0.1")


def test_a_master_that_hangs_from_the_start_is_never_joined(cluster, monkeypatch):
    monkeypatch.setattr(mooncake, "_PAUSE_S", 0)
    cluster.master.send_signal(signal.SIGSTOP)
    store = mooncake.Mooncake(cluster.url)
    with pytest.raises(OSError, match="timed out"):
        store._client.result()
    cluster.master.send_signal(signal.SIGCONT)
    assert store.fetch(store.put([memoryview(b"0123456789" * 9)]), 17, 22) == b"78901"


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=str)
def test_a_master_that_hangs_or_dies_costs_only_reuse_until_it_is_back(replica, cluster, caplog, fault):
    expected, two = (one := replica("one")).ask(QUESTION, **GIVEN), replica("two")
    two.precompute([A * 2])
    cluster.master.send_signal(fault)
    assert_same_distribution(answer := two.ask(QUESTION, **GIVEN), expected)
    assert (counts(answer), "since Mooncake failed" in caplog.text) == ((0, 3), True)
    cluster.master.send_signal(signal.SIGCONT)
    if fault == signal.SIGKILL:
        cluster.stop()
        cluster.start()

    def is_shared_again():
        one.precompute([text := " ".join(random.sample(A.split(), len(A.split())))])
        return two.ask(QUESTION, passages=[text], max_tokens=1).stats.tier_hits == {"shared": 1}

    eventually(is_shared_again)
