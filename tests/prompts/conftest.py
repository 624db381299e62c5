import json

import pytest

from kvroute_router.prompts import builtin, load_encoder
from support.prompt_cases import SMOL, TOOLS_TEMPLATE


@pytest.fixture(scope="session")
def encoder():
    return load_encoder("builtin")


@pytest.fixture(scope="session")
def smol():
    return load_encoder(SMOL)


@pytest.fixture(scope="session")
def smol_with_tools():
    return load_encoder(SMOL, TOOLS_TEMPLATE)


@pytest.fixture
def model_folder(tmp_path):
    """Makes a model's folder: the builtin tokenizer, and files given as text, bytes or JSON."""

    def make(files):
        folder = tmp_path / "model"
        for name, content in ({"tokenizer.json": builtin.tokenizer_json()} | files).items():
            text = json.dumps(content) if isinstance(content, dict | list) else content
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if text is not None:
                (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return str(folder)

    return make


@pytest.fixture
def with_template(model_folder):
    return lambda text: load_encoder(model_folder({"chat_template.jinja": text}))
