"""The docs' examples run, their links resolve, and they and `help()` match the declared settings."""

import inspect
import pydoc
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from vpi_agents.agents.configuration import LoopSettings
from vpi_agents.agents.docstrings import format_type
from vpi_agents.cli import main
from vpi_agents.learners import ODDSSettings, VPISettings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    """A block that starts with `# file: NAME` is saved, and the `python` and `vpi` lines of a shell block are run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    scope = {"__name__": __name__}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if file_header := re.match(r"# file: (\S+)", code):
            Path(file_header[1]).write_text(code)
        elif language == "python":
            exec(code, scope)
        elif language == "sh":
            for line in re.findall(r"^vpi (.*)", code, re.MULTILINE):
                assert main(shlex.split(line)) == 0
            for line in re.findall(r"^python (.*)", code, re.MULTILINE):
                process = subprocess.run([sys.executable, *shlex.split(line)], capture_output=True, text=True)
                assert process.returncode == 0, process.stderr
                assert ("Saving to" if " train " in line else "Episode Reward") in process.stdout


def test_settings_page_has_every_type_default_and_meaning():
    page = (ROOT / "docs/settings.md").read_text()
    page_without_links = re.sub(r"\[([^][]*)\]\([^)]*\)", r"\1", page)
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \| `(.+?)` \| (.+) \|$", page_without_links, re.MULTILINE)
    expected = {
        item.name: [format_type(item.type).replace("|", r"\|"), repr(item.default), item.doc]
        for settings_type in (LoopSettings, VPISettings, ODDSSettings)
        for item in fields(settings_type)
    }
    assert {name: cells for name, *cells in rows} == expected


def test_help_has_every_argument_and_setting(Agent):
    help_text = pydoc.render_doc(Agent, renderer=pydoc.plaintext)
    entry_pattern = r"^ \|  (\w+) : (.+?)(?:, default=(.+))?\n((?: \|      .+\n)+)"
    entries = {
        name: (type_name, default, " ".join(meaning.replace(" |  ", "").split()))
        for name, type_name, default, meaning in re.findall(entry_pattern, help_text, re.MULTILINE)
    }
    parameters = inspect.signature(Agent).parameters
    settings = [*fields(LoopSettings), *fields(Agent.learner_type.settings_type)]
    assert list(entries) == [*parameters, *(item.name for item in settings)]
    for name, parameter in parameters.items():
        assert entries[name][1] == ("" if parameter.default is parameter.empty else repr(parameter.default))
    for item in settings:
        assert entries[item.name] == (format_type(item.type), repr(item.default), item.doc)
    assert entries["env"][0] == "GymEnv | str | None" and entries["gamma"][:2] == ("float", "0.99")
    assert "vpi_agents.dictionaries" in entries["policy_kwargs"][2]


def test_link_targets_and_anchors_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target_path = page.parent / target if target else page
            assert target_path.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
