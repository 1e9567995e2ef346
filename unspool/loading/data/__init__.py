"""Finding, reading and caching shards."""
