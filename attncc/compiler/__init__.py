"""From a graph's text to binaries: variants, the pass pipeline, IREE and the cache key."""
