import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from vpi_agents import __version__


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_wheel_contains_both_packages_and_runs_outside_the_checkout(tmp_path):
    root = Path(__file__).parent.parent
    build_command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build_command, root], check=True, capture_output=True)
    with zipfile.ZipFile(tmp_path / f"vpi_agents-{__version__}-py3-none-any.whl") as wheel:
        names = wheel.namelist()
        wheel.extractall("site")
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"vpi_agents", "vpi_envs"}
    assert {str(path.relative_to(root)) for path in (root / "vpi_agents").rglob("*.py")} | {
        "vpi_agents/py.typed",
        "vpi_agents/experiments/zoo.json",
    } < set(names)
    command = "train --env vpi_envs/ChainWalk-v0 --steps 30 --episode-cap 5"
    code = f"import vpi_agents.cli as cli; print(cli.__file__); cli.main({command.split()})"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, text=True)
    assert "site" in output.splitlines()[0] and "mean return" in output


FAKE_PYTHON = """#!/bin/sh
# A Python of version 3.{minor}, whose venvs are copies of itself and whose pip does nothing.
if [ "$1" = -c ]; then
  exec {real} -c "import sys; sys.version_info = (3, {minor}); $2"
elif [ "$2" = venv ]; then
  [ "$3" = --clear ] && rm -rf "$4" && shift
  mkdir -p "$3/bin" && cp -n "$0" "$3/bin/python" && cp -n "$0" "$3/bin/pip"
fi
"""


def test_setup_rejects_an_old_python_and_rebuilds_its_venv(tmp_path):
    root = Path(__file__).parent.parent
    Path("scripts").mkdir()
    shutil.copy(root / "scripts/setup", "scripts")
    shutil.copy(root / "setup.cfg", ".")
    old_python, new_python = tmp_path / "python3.13", tmp_path / "python3.14"
    for python, minor in ((old_python, 13), (new_python, 14)):
        python.write_text(FAKE_PYTHON.format(real=sys.executable, minor=minor))
        python.chmod(0o755)

    def run_setup(python):
        return subprocess.run(["scripts/setup"], env=os.environ | {"PYTHON": python}, capture_output=True, text=True)

    rejected_process = run_setup(old_python)
    assert (
        rejected_process.returncode == 1
        and "3.14 or newer" in rejected_process.stderr
        and "PYTHON=" in rejected_process.stderr
    )
    assert not Path(".venv").exists()
    subprocess.run([old_python, "-m", "venv", ".venv"], check=True)
    assert run_setup(new_python).returncode == 0
    assert Path(".venv/bin/python").read_text() == new_python.read_text()
