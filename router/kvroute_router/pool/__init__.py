"""The types in a policy's methods, where released plug-ins import them from."""
