#!/usr/bin/env bash
# Installs an official SGLang release for the CPU into .tools/sglang, about 2 GB. Its wheel asks for
# CUDA packages, so its other dependencies are listed here. Releases share them.
set -euo pipefail

version=${1:?usage: install.sh VERSION}
venv=$(cd "$(dirname "$0")/../.." && pwd)/.tools/sglang
[ -e "$venv/installed-$version" ] && exit

"${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/pip" install --quiet --no-warn-conflicts --only-binary :all: --no-compile "$@"; }

# Point pip at PyTorch's CPU wheels first, or this fetches a CUDA build of several GB.
install torch==2.13.0 torchvision==0.28.0 \
  aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 compressed-tensors==0.18.0 dill distro einops \
  fastapi gguf interegular IPython jsonschema meteorjson msgspec ninja numpy openai==2.8.0 \
  openai-harmony==0.0.4 orjson packaging partial_json_parser pillow prometheus-client psutil \
  pybase64 pydantic python-dateutil python-multipart pyzmq regex requests scipy sentencepiece \
  setproctitle soundfile tiktoken tokenizers==0.23.2 tqdm transformers==5.19.0 triton uvicorn \
  uvloop xgrammar==0.2.7 xxhash zstandard
install --no-deps --upgrade --target "$venv/release-$version" "sglang==$version"
touch "$venv/installed-$version"
