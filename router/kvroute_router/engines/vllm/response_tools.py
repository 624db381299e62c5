"""The tools of a `/v1/responses` request, as the functions that vLLM shows a template."""

import json
from typing import Any

from kvroute_router.engines import custom_tools
from kvroute_router.prompts.chat import Json

SEARCH = "tool_search"

# vLLM's own words, which end up in the prompt.
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "What to search the available tools for."}
    },
    "required": ["query"],
}
_LISTED_KEYS = ("name", "parameters", "type", "allowed_callers", "description", "output_schema")


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def functions(tools: list[Json], shows_search: bool) -> list[Json]:
    """Hosted tools, such as web search, are not shown."""
    shown: list[Json] = []
    for tool in tools:
        match tool["type"]:
            case "function":
                shown.append(tool)
            case "namespace":
                members = (member for member in tool["tools"] if member["type"] == "function")
                shown += (m | {"name": full_name(tool["name"], m["name"])} for m in members)
            case "custom":
                shown.append(_function(tool["name"], tool, None, custom_tools.PARAMETERS))
            case "tool_search" if shows_search and tool.get("execution") == "client":
                parameters = tool.get("parameters") or _SEARCH_PARAMETERS
                shown.append(_function(SEARCH, tool, _SEARCH_DESCRIPTION, parameters))
    return shown


def _function(name: str, tool: Json, description: str | None, parameters: Json) -> Json:
    given = tool.get("description")
    described = {"description": (given or description) if description else given}
    return {"type": "function", "name": name, **described, "parameters": parameters}


def merged(tools: list[Json], added: list[Json]) -> list[Json]:
    """A tool of a known type and name keeps its place, and a namespace its earlier members."""
    by_key: dict[Any, Json] = {}
    for number, tool in enumerate([*tools, *added]):
        key = (tool["type"], tool["name"]) if "name" in tool else number
        if tool["type"] == "namespace" and key in by_key:
            by_key[key] = tool | {"tools": merged(by_key[key]["tools"], tool["tools"])}
        else:
            by_key[key] = tool
    return list(by_key.values())


def search_result(tools: list[Json], referable: set[str]) -> str | list[Json]:
    """References, if the template can show all the tools so. Otherwise their definitions."""
    found = functions(tools, shows_search=False)
    if found and all(function["name"] in referable for function in found):
        return [{"type": "tool_reference", "name": function["name"]} for function in found]
    listed = ({k: f[k] for k in _LISTED_KEYS if f.get(k) is not None} for f in found)
    return "\n".join(json.dumps(function, ensure_ascii=False) for function in listed)
