"""These tests run only by `make test-ray`, in a network namespace with nothing but loopback."""

import os

import pytest
from actors import SPEC
from support import ROOT

from benchmarks.local_ray import local_ray


@pytest.fixture(scope="session")
def ray():
    """Test modules import neither Ray nor the integration, which must come after this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # for Ray's workers
        with local_ray() as module:
            yield module


@pytest.fixture
def make(ray):
    """Makes sharded buffers, and closes them."""
    from episodic.integrations.ray import ShardedBuffer

    made = []

    def sharded(capacity=100_000, shards=1, writers=None, spec=SPEC, **options):
        made.append(ShardedBuffer(capacity, shards, writers or shards, spec, **options))
        return made[-1]

    yield sharded
    for each in made:
        each.close()
