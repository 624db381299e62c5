"""Which conversation a request belongs to, by the headers that clients already send."""

from collections.abc import Mapping

# An agent's subagents share its session, but each is a conversation with a cache of its own.
_SESSION_AND_SUBAGENT_HEADERS = (
    ("x-session-id", None),
    # Claude Code.
    ("x-claude-code-session-id", "x-claude-code-agent-id"),
    # Codex.
    ("session-id", "thread-id"),
    ("x-session-affinity", None),
)


def session_of(headers: Mapping[str, str], tenant: str) -> str | None:
    for session_header, subagent_header in _SESSION_AND_SUBAGENT_HEADERS:
        if session := headers.get(session_header):
            if subagent_header and (subagent := headers.get(subagent_header)):
                session = f"{session}\r{subagent}"
            # Two tenants may well both call a session "1".
            return f"{tenant}\n{session}" if tenant else session
    return None
