"""Rules about the source that no linter knows."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import get_args

import pytest

from kvroute_operator.spec import EngineName

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["packages"]["find"]["where"]
NAMES = set(get_args(EngineName))


@pytest.fixture(scope="module")
def sources():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).glob("kvroute*/**/*.py")]
    assert len(paths) > 100
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def names_an_engine(node):
    """Whether it holds an engine's name, or one of the constants that stand for an engine."""
    return any(
        (isinstance(each, ast.Constant) and each.value in NAMES)
        or (isinstance(each, ast.Name) and each.id.isupper() and each.id.lower() in NAMES)
        for each in ast.walk(node)
    )


def engine_comparisons(node):
    """Their line numbers. A class that is named for an engine may compare as it likes."""
    if isinstance(node, ast.ClassDef) and node.name.lower() in NAMES:
        return
    if isinstance(node, ast.Compare | ast.MatchValue) and names_an_engine(node):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from engine_comparisons(child)


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ('x == "vllm"', 1),
        ('x not in ("sglang", "mocker")', 1),
        ('(a, b) == ("trtllm", "decode")', 1),
        ("facts is SGLANG", 1),
        ('match x:\n case "vllm": pass', 1),
        ('class Vllm:\n y = x == "vllm"', 0),
        ('TABLE = {"vllm": 1}', 0),
    ],
)
def test_the_rule_knows_a_comparison(code, count):
    assert len(list(engine_comparisons(ast.parse(code)))) == count


def test_only_an_engines_own_class_compares_engine_names(sources):
    found = [f"{path}:{n}" for path, tree in sources.items() for n in engine_comparisons(tree)]
    assert found == []


def test_every_import_is_a_declared_dependency(sources):
    def name(text):
        return text.lower().replace("_", "-").split("[")[0].split(">")[0].split("=")[0]

    extras = PROJECT["project"]["optional-dependencies"]
    needs = sum((extras[key] for key in extras if key != "dev"), PROJECT["project"]["dependencies"])
    declared, makers = set(map(name, needs)), packages_distributions()
    imported = {
        (alias.name if isinstance(node, ast.Import) else node.module).partition(".")[0]
        for tree in sources.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    outside = {m for m in imported - sys.stdlib_module_names if not m.startswith("kvroute")}
    assert {m for m in outside if declared.isdisjoint(map(name, makers.get(m, ())))} == set()
