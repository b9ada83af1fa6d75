import ast
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "scripts" / "benchmarks"


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    return importlib.import_module("suite")


def test_integer_inventory_cases_count_as_one_task(suite):
    all_passed = dict.fromkeys(suite.SUITE, True)
    assert suite.count_tasks(all_passed) == "20 of 20"
    assert suite.count_tasks(all_passed | {"inventory-dict": False}) == "19 of 20"
    assert suite.count_tasks({"cartpole": True, "inventory-dict": True}) == "1 of 2"


def test_pass_fraction_and_return_drop_thresholds(suite):
    assert suite.has_enough_passes(8, 10) and not suite.has_enough_passes(7, 10)
    assert suite.is_stable({"best_return": -90, "final_return": -94.9}, target=-100, random_return=-200)
    assert not suite.is_stable({"best_return": -90, "final_return": -95.1}, target=-100, random_return=-200)


def test_the_suite_prints_only_its_table_and_resumes(tmp_path):
    def run_suite(arguments):
        command = [sys.executable, BENCHMARK_DIRECTORY / "suite.py", "--jobs", "1", *arguments.split()]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip().splitlines()

    first_output = run_suite(
        "--algo vpi:gamma=0.9 --tasks frozen-lake inventory-dict --seeds 1 --first-seed 100 --timesteps 50"
    )
    assert [line.split(" | ")[0] for line in first_output[:4]] == [
        "| Task",
        "| ---",
        "| frozen-lake",
        "| inventory-dict",
    ]
    assert first_output[4:] == ["", "`vpi:gamma=0.9` on seeds 100 to 100. Tasks met: 0 of 2. Met and holding: 0 of 2."]
    kept_path, deleted_path = sorted(tmp_path.glob("logs/suite_1/*/compare_1/*/*/seed100/result.json"))
    modification_time = kept_path.stat().st_mtime_ns
    deleted_path.unlink()
    assert run_suite("--resume logs/suite_1")[2] == first_output[2]
    assert deleted_path.exists() and kept_path.stat().st_mtime_ns == modification_time


def test_paired_standard_error_excludes_shared_variance(suite):
    paired = importlib.import_module("paired")
    reference = np.random.default_rng(0).random((2, 3))
    differences = np.array([[0.1, 0.2, 0.3], [-0.5, -0.5, -0.5]])
    assert paired.compute_paired_difference(reference + differences, reference) == pytest.approx(
        (-0.15, 0.1 / 3**0.5 / 2)
    )
    assert set(paired.BUDGETS).isdisjoint(importlib.import_module("_suite_tasks").PUBLISHED_HELD_OUT)


def find_early_reads(node):
    """The hyperparameters that `node` reads only once: at import, in a default argument or in a cached call."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "hyperparameters":
        yield node.attr
    if isinstance(node, ast.ImportFrom) and (node.module or "").endswith("hyperparameters"):
        yield from (alias.name for alias in node.names)
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.FunctionDef):
        decorators = {ast.unparse(item).split("(")[0].split(".")[-1] for item in node.decorator_list}
        if not decorators & {"cache", "lru_cache", "njit"}:
            children = [node.args, *node.decorator_list]
    for child in children:
        yield from find_early_reads(child)


def test_no_hyperparameter_is_read_before_paired_can_patch_it():
    sources = (BENCHMARK_DIRECTORY.parents[1] / "vpi_agents").rglob("*.py")
    constants = {name for path in sources for name in find_early_reads(ast.parse(path.read_text()))}
    assert not constants


@pytest.mark.parametrize(
    ("change", "fix"),
    [("TRACE_DECAY=0", "vpi:trace_decay="), ("FOKUS=0", "hyperparameters")],
)
def test_paired_rejects_an_invalid_constant_before_any_run(suite, change, fix, monkeypatch, capsys):
    paired = importlib.import_module("paired")
    monkeypatch.setattr(sys, "argv", ["paired", "vpi:PRIORITIZED_FRACTION=0", f"vpi:{change}"])
    monkeypatch.delattr(paired, "measure_scores")
    with pytest.raises(SystemExit):
        paired.main()
    assert fix in capsys.readouterr().err
