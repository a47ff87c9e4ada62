"""D4RL's flat layout, in HDF5 or npz, and d3rlpy 1's variant of it."""

from episodic.formats.layouts.d4rl import reader, writer
from episodic.formats.record import Format

FORMAT = Format(
    name="d4rl",
    resembles=reader.resembles,
    doubt=reader.doubt,
    read=reader.read,
    read_options=("split", "max_episode_steps"),
    write=writer.write,
    write_options=("lossy",),
)
