"""The responses route's tools that take free text. Engines show them as functions of one string."""

import json

from kvroute_router.prompts.chat import Json

# The engines' own words, which end up in the prompt.
PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


def arguments_of(call: Json) -> str:
    return json.dumps({"input": call.get("input") or ""}, ensure_ascii=False)
