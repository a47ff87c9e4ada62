"""One small file for each layout. Each ends in the `Episodes` constructor."""
