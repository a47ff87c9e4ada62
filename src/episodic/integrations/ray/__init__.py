"""One buffer over many machines, on Ray.

writers  -- blocks -->  shards: each a Ray actor that holds a Buffer  -- rows -->  samplers
    `------------- the coordinator: the rate limiter, and each shard's history -------------'

Ray places the actors, carries the calls and restarts what dies. Nothing here starts Ray.
"""

from episodic.primitives.extras import needing

with needing("ray"):
    from episodic.integrations.ray.sampler import ShardedSampler
    from episodic.integrations.ray.shard import ShardStatus
    from episodic.integrations.ray.sharded import ShardedBuffer

__all__ = ["ShardStatus", "ShardedBuffer", "ShardedSampler"]
