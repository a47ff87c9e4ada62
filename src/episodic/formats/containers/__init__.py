"""HDF5 and npz files as flat dicts of `Stored` arrays, with nothing read from outside them."""
