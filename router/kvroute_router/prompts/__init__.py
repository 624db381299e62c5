"""Turns a request into the tokens that an engine will run."""

from kvroute_router.base.prompt import Prompt, PromptError
from kvroute_router.prompts.encoder import PromptEncoder, load_encoder

__all__ = ["Prompt", "PromptEncoder", "PromptError", "load_encoder"]
