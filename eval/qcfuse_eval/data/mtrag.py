"""MTRAG's layout: a turn of a chat, with the turns before it and the passages that it needs."""

import logging
from collections.abc import Mapping

from qcfuse.errors import DocumentError
from qcfuse_eval.data.squad import Records

log = logging.getLogger(__name__)

_ROLES = {"user": "user", "agent": "assistant"}


def as_chats(origin: object, records: Records) -> Records:
    """With OpenAI's messages in place of its own. Other layouts stay."""
    kept, left_out = [], 0
    for place, record in records:
        if not isinstance(record, Mapping) or not {"input", "contexts", "targets"} <= record.keys():
            kept.append((place, record))
            continue
        try:
            messages = [
                {"role": _ROLES[turn["speaker"]], "content": turn["text"]} for turn in record["input"]
            ]
            answers = [target["text"] for target in record["targets"]]
        except (KeyError, TypeError):
            raise DocumentError(
                f"{origin}, {place}: it is not in MTRAG's layout, in which `input` and `targets` are lists "
                "of turns, each with a `text` and a `speaker` who is `user` or `agent`."
            ) from None
        if record["contexts"]:
            kept.append((place, {"messages": messages, "answers": answers, "passages": record["contexts"]}))
        else:
            left_out += 1
    if left_out:
        log.warning("%s: %d turns that have no passages are left out.", origin, left_out)
    return kept
