"""Turns a request into the tokens that an engine will run."""

from kvroute_router.prompts.encoder import PromptEncoder, load_encoder
from kvroute_router.prompts.prompt import Prompt, PromptError

__all__ = ["Prompt", "PromptEncoder", "PromptError", "load_encoder"]
