"""A module for each layout, with its `FORMAT` record. One with a writer is a package."""
