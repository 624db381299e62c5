"""One module per group of rows. Each has `async def measure(setup) -> list[Row]`."""
