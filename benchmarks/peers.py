"""The peers and the tokenizer, each installed on first use into one folder."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
from huggingface_hub import snapshot_download

DYNAMO_VERSION = "1.6.1"
VLLM_ROUTER_VERSION = "0.1.17"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPTS = Path(__file__).parent / "peer_scripts"


def _pip(venv: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [str(venv / "bin/pip"), "install", "--quiet", "--only-binary", ":all:"]
    subprocess.run([*install, *arguments], check=True)


def _install_dynamo(venv: Path) -> None:
    _pip(venv, "-r", str(Path(__file__).with_name("dynamo-requirements.txt")))
    _pip(venv, "--no-deps", f"ai-dynamo=={DYNAMO_VERSION}", f"ai-dynamo-runtime=={DYNAMO_VERSION}")


def _download_tokenizer(folder: Path) -> None:
    files = ["*config.json", "tokenizer.json", "special_tokens_map.json"]
    snapshot_download(TOKENIZER, local_dir=folder, allow_patterns=files, ignore_patterns="*/*")


@dataclass(frozen=True)
class Peers:
    folder: Path

    @property
    def dynamo_python(self) -> Path:
        return self._ensure("dyn", f"Dynamo {DYNAMO_VERSION}", _install_dynamo) / "bin/python"

    @property
    def vllm_router(self) -> Path:
        package = f"vllm-router=={VLLM_ROUTER_VERSION}"
        return self._ensure("vr", package, lambda venv: _pip(venv, package)) / "bin/vllm-router"

    @property
    def model(self) -> Path:
        return self._ensure("model", f"the tokenizer of {TOKENIZER}", _download_tokenizer)

    def _ensure(self, name: str, title: str, install: Callable[[Path], None]) -> Path:
        target = self.folder / name
        finished = target / ".installed"
        # The title has the version, so a new one is installed over the old.
        if not finished.exists() or finished.read_text() != title:
            click.echo(f"Installing {title} in {target}", err=True)
            install(target)
            finished.write_text(title)
        return target
