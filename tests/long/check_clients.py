"""Checks the server with the clients that people use, and with a page in a real browser.

    pip install langchain-openai 'pydantic-ai-slim[openai,anthropic]' litellm openai-agents
    python -m tests.long.check_clients [--only WORDS]    # with chromium on PATH

A scripted model decides to call tools, and SmolLM2-135M fills in schemas. Nothing but loopback
is contacted, once that model is downloaded.
"""

import argparse
import asyncio
import functools
import http.server
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Literal

import pydantic

from tests.support.models import REAL
from tests.support.scripted import FLAGS, save_scripted
from tests.support.servers import Server

KEY = "sesame"
QUESTION = "I am going to Oslo for 3 days. Describe my trip."
SETTINGS = {"temperature": 0, "max_tokens": 100}
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--virtual-time-budget=60000",
    "--dump-dom",
]
PAGE = """<!doctype html><body><script>
fetch("URL/v1/chat/completions", {
  method: "POST",
  headers: {"Content-Type": "application/json", "Authorization": "Bearer KEY"},
  body: JSON.stringify({messages: [{role: "user", content: "Hi!"}], stream: true}),
}).then(response => response.text()).then(events => {
  const chunks = events.split("\\n\\n").slice(0, -2).map(event => JSON.parse(event.slice(6)));
  document.body.textContent = "Answer: " + chunks.map(c => c.choices[0].delta.content).join("");
}).catch(error => document.body.textContent = "Refused: " + error);
</script>"""


class Trip(pydantic.BaseModel):
    """A trip."""

    city: Literal["Oslo", "Rome", "東京"]
    days: int = pydantic.Field(ge=1, le=30)


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Fine in {city}!"


def time() -> str:
    """The time of day."""
    return "Noon!"


def agents_sdk_tools(server: Server) -> None:
    """With its defaults: the Responses route, and strict tools."""
    import agents
    import openai

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool(name_override="weather")
    def forecast(city: Literal["Zürich"]) -> str:  # see `pydantic_ai_tools`
        asked.append(city)
        return weather(city)

    async def run() -> None:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent("Guide", model="tiny", tools=[forecast])
            whole = await agents.Runner.run(agent, "Weather and time?")
            streamed = agents.Runner.run_streamed(agent, "Weather and time?")
            assert [event async for event in streamed.stream_events()]
        assert whole.final_output == streamed.final_output == "It is sunny.", whole.new_items

    asyncio.run(run())
    assert asked == ["Zürich"] * 2, asked


def langchain_model(server: Server, **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(base_url=f"{server.url}/v1", api_key=KEY, model="tiny", **SETTINGS, **options)


def langchain_bind_tools(server: Server, **options) -> None:
    from langchain_core.messages import ToolMessage

    model = langchain_model(server, **options).bind_tools([weather, time])
    streamed = functools.reduce(lambda a, b: a + b, model.stream("Weather and time?"))
    for answer in (model.invoke("Weather and time?"), streamed):
        calls = [(call["name"], call["args"]) for call in answer.tool_calls]
        assert calls == [("weather", {"city": "Zürich"}), ("time", {})], answer
        results = [ToolMessage("Fine!", tool_call_id=call["id"]) for call in answer.tool_calls]
        assert model.invoke(["Weather and time?", answer, *results]).text == "It is sunny."


def langchain_responses_tools(server: Server) -> None:
    langchain_bind_tools(server, use_responses_api=True)


def langchain_with_structured_output(server: Server) -> None:
    for method in ("json_schema", "function_calling"):
        model = langchain_model(server).with_structured_output(Trip, method=method)
        assert isinstance(model.invoke(QUESTION), Trip)
        assert isinstance(list(model.stream(QUESTION))[-1], Trip)


def pydantic_ai_agent(server: Server, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY)
    model = OpenAIChatModel("tiny", provider=provider)
    return Agent(model, model_settings=SETTINGS, **options)


def pydantic_ai_tools(server: Server) -> None:
    from pydantic_ai import Tool

    # A grammar would make the scripted model spell its call in tokens that it has no script for.
    tools = [Tool(function, strict=False) for function in (weather, time)]
    result = pydantic_ai_agent(server, tools=tools).run_sync("Weather and time?")
    assert result.output == "It is sunny.", result.output
    assert "Fine in Zürich!" in result.all_messages_json().decode()


def pydantic_ai_anthropic_tools(server: Server) -> None:
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def follow(context, events) -> None:
        async for _ in events:
            pass

    for handler in (None, follow):  # with one, it streams
        provider = AnthropicProvider(base_url=server.url, api_key=KEY)
        agent = Agent(AnthropicModel("tiny", provider=provider), tools=[weather, time])
        result = agent.run_sync("Weather and time?", event_stream_handler=handler)
        assert result.output == "It is sunny.", result.output
        assert "Fine in Zürich!" in result.all_messages_json().decode()


def pydantic_ai_output_type(server: Server) -> None:
    from pydantic_ai import NativeOutput

    for output_type in (Trip, NativeOutput(Trip)):
        agent = pydantic_ai_agent(server, output_type=output_type)
        assert isinstance(agent.run_sync(QUESTION).output, Trip)


def litellm_context_window(server: Server) -> None:
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    for provider in ("openai", "hosted_vllm"):
        for length in (2_000, 500_000):  # too many tokens, and too many characters to count them
            messages = [{"role": "user", "content": "x " * length}]
            try:
                litellm.completion(
                    f"{provider}/tiny", messages, api_base=f"{server.url}/v1", api_key=KEY
                )
            except litellm.ContextWindowExceededError:
                continue
            raise AssertionError("a prompt that is too long was taken")


def chromium_fetch(server: Server, folder: str, allowed: str, other: str) -> None:
    Path(folder, "index.html").write_text(PAGE.replace("URL", server.url).replace("KEY", KEY))
    browser = shutil.which("chromium")
    assert browser, "chromium is not on PATH"
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for origin, expected in ((allowed, "Answer: It is sunny."), (other, "Refused: TypeError")):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
            command = [browser, *CHROMIUM_FLAGS, *as_root, f"--user-data-dir={profile}", origin]
            page = subprocess.run(command, capture_output=True, text=True, timeout=180).stdout
        assert expected in page, page


def serve_pages(folder: str) -> str:
    """At a port, and so an origin, of their own."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            pass

    handler = functools.partial(Quiet, directory=folder)
    pages = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=pages.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{pages.server_port}"


def refuse_other_hosts(event: str, arguments: tuple) -> None:
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"a client tried to reach {arguments[0]!r}")


def main(only: list[str]) -> None:
    os.environ.update(OFFLINE)
    sys.addaudithook(refuse_other_hosts)
    failed = 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as pages:
        allowed, other = serve_pages(pages), serve_pages(pages)
        flags = [f"--api-key={KEY}", "--max-model-len=1024"]
        cors = f"--allowed-origins={allowed}"
        with (
            Server("target", save_scripted(folder), *flags, cors, *FLAGS["hermes"]) as scripted,
            Server("target", REAL, *flags, "--served-model-name=tiny") as real,
        ):
            for check, *arguments in (
                (agents_sdk_tools, scripted),
                (langchain_bind_tools, scripted),
                (langchain_responses_tools, scripted),
                (langchain_with_structured_output, real),
                (pydantic_ai_tools, scripted),
                (pydantic_ai_anthropic_tools, scripted),
                (pydantic_ai_output_type, real),
                (litellm_context_window, real),
                (chromium_fetch, scripted, pages, allowed, other),
            ):
                if not any(words in check.__name__ for words in only):
                    continue
                try:
                    check(*arguments)
                    print(f"ok      {check.__name__}", flush=True)
                except Exception:
                    failed += 1
                    print(f"FAILED  {check.__name__}\n{traceback.format_exc(-3)}", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--only", nargs="+", default=[""], help="checks with one of these in their name"
    )
    main(parser.parse_args().only)
