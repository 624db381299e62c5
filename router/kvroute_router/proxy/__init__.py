"""The router's public port: guards on the way in, and a relay of the engine's bytes."""
