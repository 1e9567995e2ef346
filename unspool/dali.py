"""Parts for your own DALI pipelines."""

from unspool.loading.operator import neural_codec, register
from unspool.loading.source import ShardSource

__all__ = ["ShardSource", "neural_codec", "register"]
