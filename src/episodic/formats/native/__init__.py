"""Our own format: one checksummed HDF5 file with no pickle. `docs/saving.md` describes it."""
