"""Applications with a search tool, written as each client's own manual would.

Each gives its answer to `question`, and the cached tokens of its last request.
"""

import asyncio
import json
from functools import partial
from typing import Literal

import agents
import openai
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

SYSTEM = "Always call the search tool first. Then answer in one short sentence from what it returns."
Query = Literal["captain", "fares"]
"""A random model would never end a string."""


class Captain(BaseModel, extra="forbid"):  # Or a random model may begin another key, and never end it.
    """The captain who was asked about."""

    captain: Literal["Corwin Ashgrove", "Ysolde Brackwater", "Maud Pellerin"]


def searching(passages):
    def search(query: Query) -> str:
        """Search the ferry company's handbook."""
        return "\n\n".join(passages)

    return search


TOOL = {
    "name": "search",
    "description": "Search the ferry company's handbook.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
}


def openai_chat(url, question, passages):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    tools = [{"type": "function", "function": TOOL}]
    with openai.OpenAI(base_url=url, api_key="key-one") as client:
        for _ in range(4):
            options = {"tools": tools, "stream_options": {"include_usage": True}}
            with client.chat.completions.create(
                model="default", messages=messages, stream=True, **options
            ) as stream:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                for chunk in stream:
                    state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
            messages.append((message := reply.choices[0].message).to_dict())
            if not message.tool_calls:
                return message.content, reply.usage.prompt_tokens_details.cached_tokens
            for call in message.tool_calls:
                result = searching(passages)(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError("It never answered.")


def openai_responses(url, question, passages):
    items = [{"role": "user", "content": question}]
    options = {"model": "default", "instructions": SYSTEM, "tools": [{"type": "function", **TOOL}]}
    with openai.OpenAI(base_url=url, api_key="key-one") as client:
        for _ in range(4):
            with client.responses.stream(input=items, **options) as stream:
                response = stream.get_final_response()
            items += response.output
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text, response.usage.input_tokens_details.cached_tokens
            for call in calls:
                result = searching(passages)(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    raise AssertionError("It never answered.")


def langchain(url, question, passages, method=None):
    llm, search = ChatOpenAI(base_url=url, api_key="key-one", model="default"), tool(searching(passages))
    messages = [SystemMessage(SYSTEM), HumanMessage(question)]
    messages.append(llm.bind_tools([search]).invoke(messages))
    messages += map(search.invoke, messages[-1].tool_calls)
    if method is None:
        reply = llm.bind_tools([search]).invoke(messages)
        return reply.content, reply.usage_metadata["input_token_details"]["cache_read"]
    if method == "json_mode":
        messages[0] = SystemMessage('Answer in JSON, in the form {"captain": "<full name>"}.')
    reply = llm.with_structured_output(Captain, method=method, include_raw=True).invoke(messages)
    return reply["parsed"].captain, reply["raw"].usage_metadata["input_token_details"]["cache_read"]


def llamaindex(url, question, passages):
    async def run():
        options = {"is_chat_model": True, "is_function_calling_model": True}
        options["additional_kwargs"] = {"stream_options": {"include_usage": True}}
        llm = OpenAILike(api_base=url, api_key="key-one", model="default", **options)
        return await FunctionAgent(tools=[searching(passages)], llm=llm, system_prompt=SYSTEM).run(question)

    output = asyncio.run(run())
    return str(output), output.raw["usage"]["prompt_tokens_details"]["cached_tokens"]


def agents_sdk(url, question, passages, kind=agents.OpenAIResponsesModel):
    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="key-one") as client:
            tools = [agents.function_tool(searching(passages))]
            agent = agents.Agent("clerk", instructions=SYSTEM, tools=tools, model=kind("default", client))
            return await agents.Runner.run(agent, question)

    agents.set_tracing_disabled(True)  # It would send each run to OpenAI.
    result = asyncio.run(run())
    return result.final_output, result.raw_responses[-1].usage.input_tokens_details.cached_tokens


APPLICATIONS = {
    **{own.__name__: own for own in (openai_chat, openai_responses, langchain, llamaindex, agents_sdk)},
    **{
        f"langchain_{own}": partial(langchain, method=own)
        for own in ("json_schema", "function_calling", "json_mode")
    },
    "agents_sdk_chat": partial(agents_sdk, kind=agents.OpenAIChatCompletionsModel),
}
