"""Our own format: one checksummed HDF5 file with no pickle. `docs/formats.md` describes it."""
