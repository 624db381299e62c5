"""Prints pip constraints that hold every dependency at the lowest release that we allow."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [needs for name, needs in project["optional-dependencies"].items() if name != "dev"]
for requirement in sum(extras, project["dependencies"]):
    floor = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
    if floor is None:
        raise SystemExit(f"{requirement} has no floor")
    print(f"{floor[1]}=={floor[2]}")
    # A test tool that must match it. Left to itself, pip tries every release.
    if floor[1] == "grpcio":
        print(f"grpcio-health-checking=={floor[2]}")
