"""Which worker gets a request, and when. Nothing here does I/O or reads a clock."""
