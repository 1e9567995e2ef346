"""Converting datasets to shards of `.nic` files."""
