"""Rewrites the generated files. Run it in the repository's root."""

from pathlib import Path

from kvroute_operator.schema.files import generated_files

if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(path).write_text(text, encoding="utf-8")
