"""Streaming replies with one JSON object on each line."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from fastapi import Response

from qcfuse.server.chat import EventStream
from qcfuse.server.errors import error_status_and_body

Json = dict[str, Any]


def respond(events: AsyncGenerator[Json, None]) -> Response:
    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield json.dumps(event) + "\n"
        except Exception as error:
            yield json.dumps(error_status_and_body(error)[1]) + "\n"

    return EventStream(lines(), events)
