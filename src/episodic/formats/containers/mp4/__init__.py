"""MP4 files, as tables of the packets of their video. Nothing here decodes a frame."""
