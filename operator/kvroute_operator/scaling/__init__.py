"""How many workers a pool needs, and which to remove. No I/O, so the simulator runs it too."""
