"""Parts for your own DALI pipelines."""

from unspool.loading.dali_operator import neural_codec, register
from unspool.loading.shard_source import ShardSource

__all__ = ["ShardSource", "neural_codec", "register"]
