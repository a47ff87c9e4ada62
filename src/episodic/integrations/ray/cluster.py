"""The actors of one sharded buffer, as its writers and samplers reach them."""

from __future__ import annotations

from typing import Any, NamedTuple


class Cluster(NamedTuple):
    shards: list[Any]
    coordinator: Any
    is_limited: bool  # whether blocks and batches need the coordinator's permission
    min_steps: int
    timeout: float | None
