"""From the body of a chat or a completion, and the service's defaults, to a `Query`."""

from typing import Any

from qcfuse.errors import RequestError
from qcfuse.methods.registry import resolve_method
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import as_messages
from qcfuse.query import Query
from qcfuse.server.forms import read_form
from qcfuse.server.schemas import MAX_TOKENS, Chat, Completion
from qcfuse.server.service import Defaults
from qcfuse.structure.calls import Tool

_SAMPLING = {"top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"}
_FOR_PASSAGES = {"documents", "query", "template", "filter", "min_score"}


def _shared(body: Chat | Completion, defaults: Defaults, tenant: str) -> dict[str, Any]:
    resolve_method(method := body.method or defaults.method)
    sampling = body.model_dump(include=_SAMPLING, exclude_none=True)
    if body.top_k == -1:
        sampling["top_k"] = 0
    if body.top_p == 0:
        sampling |= {"top_p": 1.0, "top_k": 1}
    longest = body.max_completion_tokens or body.max_tokens or MAX_TOKENS
    return {
        "method": method,
        "ratio": body.ratio,
        "max_tokens": MAX_TOKENS if longest == -1 else min(longest, MAX_TOKENS),
        # Several answers that are all the same would be of no use.
        "temperature": float(body.n > 1) if body.temperature is None else body.temperature,
        "on_miss": body.on_miss,
        "tenant": tenant,
        "salt": body.cache_salt or "",
        "stop": [stop for stop in body.stop if stop],
        "sampling": sampling,
    }


def _template_variables(chat: Chat, tools: list[Tool]) -> dict[str, Any]:
    """Clients have several ways to turn thinking off. The template's own variables come first."""
    thinks = chat.enable_thinking
    if thinks is None and chat.thinking:
        thinks = chat.thinking.type != "disabled"
    if thinks is None and chat.reasoning_effort:
        thinks = chat.reasoning_effort != "none"
    given = {"enable_thinking": thinks, "reasoning_effort": chat.reasoning_effort, "tools": tools or None}
    return {name: value for name, value in given.items() if value is not None} | chat.chat_template_kwargs


def chat_query(
    chat: Chat, defaults: Defaults, tenant: str, prompts: PromptBuilder
) -> tuple[Query, list[str]]:
    """With the fields that this model cannot honour."""
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.")
    messages = as_messages(chat.messages, None)
    continued = messages[-1]["role"] == "assistant"
    if chat.continue_final_message is (not continued) or chat.add_generation_prompt is continued:
        raise RequestError(
            "A final assistant message is always continued, and any other is answered. Leave out "
            "`continue_final_message` and `add_generation_prompt`."
        )
    wants_passages = any(getattr(chat, field) for field in _FOR_PASSAGES)
    context = chat.context or ("retrieve" if wants_passages else defaults.context)
    form, shown, ignored = read_form(chat, messages, prompts)
    query = Query.of(
        messages,
        **_shared(chat, defaults, tenant),
        context=context,
        template=chat.template or (defaults.template if context == "retrieve" else None),
        passages=chat.documents,
        query=chat.query,
        top_k=chat.top_k_documents,
        filter=chat.filter,
        min_score=chat.min_score,
        top_logprobs=max(chat.top_logprobs, int(chat.logprobs)),
        chat_template_kwargs=_template_variables(chat, shown),
        form=form,
    )
    return query, ignored


def completion_query(completion: Completion, defaults: Defaults, tenant: str) -> Query:
    if completion.context == "retrieve":
        raise RequestError("A completion's prompt has no place for passages. Use /v1/chat/completions.")
    return Query(
        messages=[],
        raw=completion.prompt,
        **_shared(completion, defaults, tenant),
        context="find" if (completion.context or defaults.context) == "find" else "none",
        top_logprobs=0 if completion.logprobs is None else max(completion.logprobs, 1),
    )
