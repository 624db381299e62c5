"""What the router knows of its workers: who they are, their health, their load, their caches."""
