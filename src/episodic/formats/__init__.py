"""Files. Each module in `layouts` holds the record of a format, and `table` lists them.

`containers` open HDF5 and npz safely, `reading` and `writing` hold what the layouts share, and
`native` is our own format. h5py is imported only when a file is touched.
"""
