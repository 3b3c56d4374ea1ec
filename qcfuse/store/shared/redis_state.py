"""The server's side of an exchange: the Redis keys for learned passages, removals and the log of changes."""

import json
import logging
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from qcfuse.store.passage_tables import ANY_TENANT, MAX_TOMBSTONES, PassageRecord, Tombstones, VersionVector
from qcfuse.store.shared.connection import PREFIX, add_checksum, keys_with_prefix, strip_checksum
from qcfuse.store.shared.local_state import Changes, SharedLogPosition

log = logging.getLogger(__name__)

LOG, _KNOWN = f"{PREFIX}log", f"{PREFIX}known:"
_VECTOR, _TOMBSTONES, _TENANTS = f"{PREFIX}forgettings", f"{PREFIX}tombstones", f"{PREFIX}tenants"
_TYPES = {LOG: b"stream", _VECTOR: b"string", _TOMBSTONES: b"zset", _TENANTS: b"hash"}
_FIELD = b"news"
_MAX_LOGGED = 10_000


def _place(entries: Sequence[Any]) -> SharedLogPosition:
    """The place of the last of these log entries."""
    if not entries:
        return SharedLogPosition()
    name, fields = entries[-1]
    return SharedLogPosition(
        int(name.partition(b"-")[0]), int.from_bytes(fields.get(_FIELD, b"")[-8:], "big")
    )


def end_of_log(client: Any) -> SharedLogPosition | None:
    """The place of the log's last entry, or None if its key holds another type of value."""
    (entries,) = client.pipeline(False).xrevrange(LOG, count=1).execute(raise_on_error=False)
    if isinstance(entries, Exception) and "WRONGTYPE" not in str(entries):
        raise entries
    return None if isinstance(entries, Exception) else _place(entries)


def clear_corrupt_keys(client: Any) -> None:
    """Delete keys of the wrong type, and the log with them, so that every replica sends its state again."""
    pipeline = client.pipeline(False)
    for key in _TYPES:
        pipeline.type(key)
    found = zip(_TYPES.items(), pipeline.execute(), strict=True)
    if damaged := [key for (key, wanted), kind in found if kind not in (wanted, b"none")]:
        log.warning("%s is damaged in the shared store, and starts afresh.", damaged[0])
        client.delete(LOG, *damaged)


@dataclass
class LogChanges:
    """The changes that the shared log holds after some place."""

    end: SharedLogPosition
    is_lost: bool
    """Whether the log fails to lead from that place to its end. Only `checksum` is then of use."""
    checksum: int | None = None
    """The checksum of the server's version vector."""
    known: set[str] = field(default_factory=set)
    tombstones: Tombstones = field(default_factory=dict)

    @classmethod
    def read(cls, client: Any, since: SharedLogPosition) -> "LogChanges":
        entries = client.xrange(LOG, since.position) if since.position else []
        if is_lost := not entries or _place(entries[:1]) != since:
            entries = client.xrevrange(LOG, count=1)
        news = cls(_place(entries), is_lost)
        for index, (_, fields) in enumerate(entries):
            if (saved := strip_checksum(LOG, fields.get(_FIELD))) is None:
                news.is_lost, news.checksum = True, None
                continue
            known, tombstones, news.checksum, _ = json.loads(saved)
            if index:
                news.known.update(known)
                news.tombstones = merge_tombstones(news.tombstones, tombstones)
        return news


def merge_tombstones(ours: Tombstones, theirs: Tombstones) -> Tombstones:
    """Merge `theirs` into `ours` in place, keeping the later time for each passage."""
    ours.update((id_, when) for id_, when in theirs.items() if when > ours.get(id_, 0))
    return ours


def passage_ids(client: Any) -> set[str]:
    return set(keys_with_prefix(client, _KNOWN))


def version_vector(client: Any) -> VersionVector:
    saved = json.loads(strip_checksum(_VECTOR, client.get(_VECTOR)) or b"{}")
    return {bytes.fromhex(key): when for key, when in saved.items()}


def tombstones(client: Any) -> Tombstones:
    saved = client.zrange(_TOMBSTONES, 0, -1, withscores=True)
    return {
        raw_id.hex(): int(when) for member, when in saved if (raw_id := strip_checksum(_TOMBSTONES, member))
    }


def passages(client: Any, wanted: Collection[str]) -> Changes:
    """Fetch the wanted passages that are present and valid, with their tenants."""
    found, keys = Changes(), [_KNOWN + passage_id for passage_id in wanted]
    for saved in filter(None, map(strip_checksum, keys, client.mget(keys) if keys else ())):
        record = PassageRecord.of_row(saved[8:], int.from_bytes(saved[:8], "big") / 1000)
        found.known[record.passage_id] = record
    if scopes := list({record.scope for record in found.known.values()}):
        for scope, saved in zip(scopes, client.hmget(_TENANTS, scopes), strict=True):
            found.tenants[scope] = strip_checksum(_TENANTS + scope.hex(), saved) or ANY_TENANT
    return found


def publish(
    client: Any, transaction: Any, ours: Changes, checksum: int, end: SharedLogPosition, ttl: int
) -> SharedLogPosition:
    """Send `ours` in `transaction`, which watches the log. Any vector in it replaces the server's."""
    if ours.dropped:  # Delete first, outside the transaction: a full server accepts nothing else.
        client.delete(*(_KNOWN + passage_id for passage_id in ours.dropped))
    transaction.multi()
    for passage_id, record in ours.known.items():
        used = record.used or time.time()
        if (left_ms := round(1000 * (used + ttl - time.time()))) > 0:
            row = round(1000 * used).to_bytes(8, "big") + record.row()
            transaction.set(_KNOWN + passage_id, add_checksum(_KNOWN + passage_id, row), px=left_ms)
    for scope in {record.scope for record in ours.known.values()}:
        if (tenant := ours.tenants[scope]) != ANY_TENANT:
            transaction.hset(_TENANTS, scope, add_checksum(_TENANTS + scope.hex(), tenant))
    if ours.vector:
        text = json.dumps({key.hex(): when for key, when in ours.vector.items()})
        transaction.set(_VECTOR, add_checksum(_VECTOR, text.encode()))
    if ours.tombstones:
        members = {
            add_checksum(_TOMBSTONES, bytes.fromhex(id_)): when for id_, when in ours.tombstones.items()
        }
        transaction.zadd(_TOMBSTONES, members, gt=True).zremrangebyrank(_TOMBSTONES, 0, -MAX_TOMBSTONES - 1)
    entry = add_checksum(
        LOG, json.dumps([[*ours.known], ours.tombstones, checksum, secrets.token_hex(8)]).encode()
    )
    transaction.xadd(LOG, {_FIELD: entry}, f"{end.position + 1}-0", maxlen=_MAX_LOGGED)
    transaction.execute()
    return SharedLogPosition(end.position + 1, int.from_bytes(entry[-8:], "big"))
