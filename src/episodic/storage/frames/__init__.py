"""Frames: a column holds integer keys, and a store beside it decodes them.

`column` and `store` are the two halves. `blob_store` decodes `blobs` with `codecs`, and `writer`
encodes frames as they arrive.
"""
