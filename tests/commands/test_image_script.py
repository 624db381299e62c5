"""`make image` with only the programs that a Mac has, and a stand-in for Docker."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_it_finds_docker_and_builds_for_the_nodes_platform(tmp_path):
    for name in ("bash", "dirname", "sed", "perl"):
        (tmp_path / name).symlink_to(shutil.which(name))
    docker = tmp_path / "docker"
    docker.write_text(f'#!{tmp_path}/bash\necho "$@" >>"{tmp_path}/calls"\n')
    docker.chmod(0o755)
    environment = os.environ | {"PATH": str(tmp_path), "PLATFORM": "linux/amd64"}
    subprocess.run([ROOT / "e2e/image.sh", "own:1", "out.tar"], env=environment, check=True)
    assert (tmp_path / "calls").read_text().splitlines() == [
        "info",
        f"build --platform linux/amd64 --tag own:1 {ROOT.resolve()}",
        "save --output out.tar own:1",
    ]
