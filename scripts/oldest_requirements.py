"""Print each dependency of pyproject.toml, pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if not requirement.startswith("fedfit["):
            print(re.sub(r",<[\d.]+", "", requirement).replace(">=", "=="))
