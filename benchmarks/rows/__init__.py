"""Each group of rows is an async function from a `Setup` to a list of `Row`."""
