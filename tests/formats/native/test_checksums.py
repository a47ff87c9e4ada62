"""However an array's checksum is worked out, it is zlib's CRC-32."""

import zlib

import numpy as np
import pytest

from episodic.formats.native import checksums

DATA = np.random.default_rng(0).integers(256, size=12_000_000, dtype=np.uint8)


@pytest.mark.parametrize("folding_seconds", [0, 60], ids=["folding cut short", "folded"])
@pytest.mark.parametrize("size", [0, 5, 1 << 19, 1 << 23, 9_327_455, 11_999_997])
def test_the_checksum_is_a_plain_crc(monkeypatch, size, folding_seconds):
    monkeypatch.setattr(checksums, "_FOLDING_SECONDS", folding_seconds)
    data, moved = DATA[3 : 3 + size], []
    assert checksums.checksum_while(moved.append, data, 77) == zlib.crc32(data, 77)
    assert np.array_equal(np.concatenate(moved), data)
