"""A dataset ten times the memory that a process may use, from recording to an epoch."""

import sys

import pytest
from support import run_python

pytest.importorskip("torch")

SCRIPT = """
    import re, resource, sys
    import numpy as np, torch, episodic as ep
    from episodic.cli import main
    from episodic.integrations.torch import SamplerDataset

    folder, cap, length, row = sys.argv[1] + "/demos", 64 << 20, 64, (128, 128, 3)
    torch.set_num_threads(1)
    # The cap is on top of what importing PyTorch has taken. Forked workers inherit it.
    used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + cap, used + cap))

    count = 10 * cap // (length * np.prod(row)) + 1
    for number in range(count):
        image = np.full((length + 1, *row), number, np.uint8)
        ep.append(folder, {"obs": image, "action": number * length + np.arange(length)})
    del image
    data = ep.load(folder, mmap=True)
    assert data.nbytes > 10 * cap
    train, test = data.split(0.1, seed=0)
    assert abs(data.stats(["obs"])["obs"]["mean"][0] - count / 2) < 10

    sampler = ep.Sampler(train, ep.Transitions(), seed=0)
    seen = []
    for batch in torch.utils.data.DataLoader(
        SamplerDataset(sampler, 16, epochs=True), batch_size=None, num_workers=2,
        multiprocessing_context="fork", timeout=60,
    ):
        assert (batch["next_obs"][:, -1, -1, -1] == batch["action"] // length).all()
        seen += batch["action"].tolist()
    assert sorted(seen) == train["action"].values.tolist()

    assert main(["convert", folder, folder + ".h5", "--frames", "zstd"]) == 0
    assert main(["check", folder + ".h5"]) == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_ten_times_the_cap_is_recorded_split_read_and_converted(tmp_path):
    try:
        assert "no faults" in run_python(SCRIPT, tmp_path)
    finally:
        for file in tmp_path.glob("demos/*.h5"):
            file.unlink()
