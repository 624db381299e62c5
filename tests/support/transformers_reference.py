"""Transformers' own answers, from a process of its own because it pins an older `tokenizers`.

Its packages are installed once into .tools/. trl is there only for the model families' chat
templates that it ships, which are not ours to commit.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

TRANSFORMERS, TRL = "transformers==5.19.0", "trl==1.20.0"
FOLDER = Path(__file__).parents[2] / ".tools" / f"{TRANSFORMERS}-{TRL}".replace("==", "-")

# The templates in trl that stand for each family.
FAMILIES = {
    "Llama": ("llama3", "llama3_1", "llama3_2"),
    "Qwen": ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_vl", "qwen3_5_think"),
    "Mistral": ("mistral", "mistral_v3", "mistral_medium_3_5"),
    "Gemma": ("gemma", "gemma3", "gemma4"),
    "DeepSeek": ("deepseekv3", "deepseek_r1_distill"),
}


def _install():
    if FOLDER.exists():
        return
    partial = FOLDER.with_name(f"{FOLDER.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", partial]
    subprocess.run([*pip, TRANSFORMERS], check=True)
    subprocess.run([*pip, "--no-deps", TRL], check=True)
    partial.rename(FOLDER)


def template_path(name):
    _install()
    return FOLDER / "trl" / "chat_templates" / f"{name}.jinja"


def run(jobs):
    """Each job is a model, a tokenizer method and its arguments. A refusal gives None."""
    _install()
    env = os.environ | {"PYTHONPATH": str(FOLDER)}
    # Keeping bytecode makes every later run several times faster.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(jobs),
        env=env,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _answer(jobs):
    from jinja2 import TemplateError
    from transformers import AutoTokenizer

    models = {model for model, _, _ in jobs}
    loaded = {name: AutoTokenizer.from_pretrained(name, truncation_side="left") for name in models}
    for model, method, arguments in jobs:
        try:
            yield getattr(loaded[model], method)(**arguments)
        except (TemplateError, TypeError, ValueError):
            yield None


if __name__ == "__main__":
    json.dump(list(_answer(json.load(sys.stdin))), sys.stdout)
