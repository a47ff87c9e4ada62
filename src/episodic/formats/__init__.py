"""Files: `containers` open them safely, `readers` and `writers` know other people's layouts, and
`native` is our own format. h5py is imported only when a file is touched."""
