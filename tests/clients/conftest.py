"""Real client packages against the real server. They talk to it alone: whatever else they would send is off."""

import os

import pytest

# Before any of them is imported.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_OFFLINE_MODE": "true",
    "OTEL_SDK_DISABLED": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(autouse=True)
def endpoint(server, monkeypatch):
    """Points the clients at the server as a user would, through the environment."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)  # LangChain would prefer it.
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """A server whose model decides by itself to call a tool."""
    from tests.clients.common import GRANITE
    from tests.server.process import serve

    with serve(tmp_path_factory.mktemp("granite"), GRANITE, "--kv-cache-memory", "512MiB") as running:
        yield running
