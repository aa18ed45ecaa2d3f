"""The wheel's contents, its startup hook, and the requirements that stand in for dm-control's."""

import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_the_wheel_contains_the_hook_and_yaml(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    # The environment's own copy of the hook is switched off, so that only the wheel's can register.
    code = f"""
import os, pkgutil, site, sys
del os.environ["SB3_CAIF_ZOO_HOOK"]
sys.modules.pop("sb3_caif_zoo_hook", None)
sys.path.insert(0, {str(site)!r})
finder_count = len(sys.meta_path)
site.addsitedir({str(site)!r})
assert len(sys.meta_path) == finder_count + 1
pkgutil.resolve_name({(site / "sb3_caif_zoo_hook.start").read_text().strip()!r})()
assert len(sys.meta_path) == finder_count + 1
from rl_zoo3 import ALGOS
from sb3_caif.zoo.hyperparams import hyperparams_file
assert "caif" in ALGOS
print(hyperparams_file("caif", "paper"))
"""
    environ = os.environ | {"SB3_CAIF_ZOO_HOOK": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environ, text=True)
    assert Path(output.strip()) == site / "sb3_caif/hyperparams/paper/caif.yml"


def test_the_extra_covers_every_requirement_of_dm_control_but_labmaze():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        Requirement(line).name for line in project["dependencies"] + project["optional-dependencies"]["dm-control"]
    }
    required = {one.name for one in map(Requirement, requires("dm-control")) if not one.marker}
    assert required - declared == {"labmaze"}
