"""Prints pip constraints that hold each dependency, and matplotlib, at its floor in pyproject.toml."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["plot"]:
    name, floor = requirement.split(",")[0].split(">=")
    print(f"{name}=={floor}")
