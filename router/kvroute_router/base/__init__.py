"""What every layer of the router uses."""
