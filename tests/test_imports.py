"""Imports point one way, and only the top layers import SB3 or torch."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE_PATHS = sorted((ROOT / "vpi_agents").rglob("*.py"))
LAYERS = [
    {"extras", "actions", "validation", "sparse"},
    {"data", "evaluation"},
    {"dictionaries"},
    {"policy"},
    {"explaining", "export"},
    {"learners"},
    {"offline"},
    {"agents"},
    {"experiments"},
    {"cli"},
]
LAYER_INDICES = {name: layer_index for layer_index, layer in enumerate(LAYERS) for name in layer}


def iterate_imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package_name", sorted(LAYER_INDICES))
def test_layer_imports_only_lower_layers(package_name):
    paths = [*(ROOT / "vpi_agents").glob(f"{package_name}.py"), *(ROOT / "vpi_agents" / package_name).rglob("*.py")]
    assert paths
    for path in paths:
        for module in iterate_imports(path):
            if module[0] == "vpi_agents" and module[1] not in (package_name, "__version__"):
                assert LAYER_INDICES[module[1]] < LAYER_INDICES[package_name], (path, module)
            assert (
                module[0] not in ("torch", "stable_baselines3")
                or LAYER_INDICES[package_name] >= LAYER_INDICES["agents"]
            ), path


def test_envs_do_not_import_agents():
    assert not [
        module for path in (ROOT / "envs").glob("*.py") for module in iterate_imports(path) if module[0] == "vpi_agents"
    ]


def test_help_imports_neither_torch_nor_numpy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vpi_agents", "--help"], capture_output=True, text=True
    )
    assert "train" in process.stdout and "torch" not in process.stderr and "numpy" not in process.stderr


def test_import_graph_is_acyclic():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCE_PATHS}
    graph = {}
    for name, path in paths.items():
        candidates = {".".join(module[:length]) for module in iterate_imports(path) for length in (-1, None)}
        packages = {f"{candidate}.__init__" for candidate in candidates if not name.startswith(f"{candidate}.")}
        graph[name] = (candidates | packages) & paths.keys()
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths) > 50


def test_no_module_reads_another_objects_private_attributes():
    for path in SOURCE_PATHS:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                assert ast.unparse(node.value) in ("self", "cls", "super()"), (path, node.lineno)


def test_pywavelets_loads_only_for_wavelets():
    code = "import sys; from vpi_agents import Policy, evaluate_values; print('pywt' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
