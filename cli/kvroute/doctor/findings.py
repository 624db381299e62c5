"""What the doctor found, and how it is printed."""

from typing import Literal, NamedTuple

MAX_TEXT_CHARS = 1500


class Finding(NamedTuple):
    verdict: Literal["ok", "problem", "unknown"]
    subject: str
    text: str


def _printable(text: str) -> str:
    """A server's words must not drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def report(findings: list[Finding]) -> str:
    lines = [
        f"{'PROBLEM' if verdict == 'problem' else verdict:8}{subject:9}"
        + _printable(text[:MAX_TEXT_CHARS])
        for verdict, subject, text in findings
    ]
    verdicts = [finding.verdict for finding in findings]
    if problems := verdicts.count("problem"):
        summary = f"{problems} problem{'s' if problems > 1 else ''} found."
    elif "unknown" in verdicts:
        summary = "No problem found, but not everything could be checked."
    else:
        summary = "No problem found."
    return "\n".join([*lines, "", summary])
