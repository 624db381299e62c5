"""What sidecars, routers and the operator share: wire messages, hashing and the bus."""
