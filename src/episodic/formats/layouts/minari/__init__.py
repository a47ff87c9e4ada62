"""Minari's datasets in HDF5. Those in Arrow or Parquet have their own record, in `arrow`."""

from episodic.formats.layouts.minari import reader, writer
from episodic.formats.record import Format

FORMAT = Format(
    name="minari",
    resembles=reader.resembles,
    doubt=reader.doubt,
    read=reader.read,
    write=writer.write,
    write_options=("lossy",),
    writes_folder=True,
)
