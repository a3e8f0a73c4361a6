"""Getting to know an upstream: what `relaycore add` finds and writes, and what `relaycore probe` tries."""
