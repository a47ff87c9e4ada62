"""The zarr stores of Diffusion Policy and UMI."""

from episodic.formats.layouts.diffusion_policy import reader
from episodic.formats.record import Format

FORMAT = Format(name="zarr", resembles=reader.resembles, read=reader.read)
