"""Where steps are kept: `Episodes` (fixed) and `Buffer` (live), both read through a `Store`."""
