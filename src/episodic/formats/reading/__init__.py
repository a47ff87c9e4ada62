"""What the readers share: from a file's arrays to `Episodes`."""
