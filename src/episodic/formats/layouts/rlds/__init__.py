"""RLDS: folders of TFRecords, as TensorFlow Datasets writes them. A record is an episode."""

from episodic.formats.layouts.rlds import reader
from episodic.formats.record import Format

FORMAT = Format(
    name="rlds",
    resembles=reader.resembles,
    doubt=reader.doubt,
    read=reader.read,
    read_options=("split", "last_row"),
)
