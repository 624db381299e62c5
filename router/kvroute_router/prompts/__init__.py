"""Turns a request into the tokens that an engine will run."""

from kvroute_router.prompts.encoder import PromptEncoder, load_encoder

__all__ = ["PromptEncoder", "load_encoder"]
