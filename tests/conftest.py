import os

import pytest

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


@pytest.fixture(params=["vpi", "odds-td"])
def Agent(request):
    from vpi_agents.agents import AGENTS

    return AGENTS[request.param]


@pytest.fixture(autouse=True)
def redirect_sb3_logs(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path_factory.getbasetemp()))
