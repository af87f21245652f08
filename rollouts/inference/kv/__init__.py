"""KV retention: the device pool, its prefix index, and the external tiers."""
