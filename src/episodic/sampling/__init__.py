"""A `Sampler` joins a view (what is read around a step) to a selection (which steps are drawn)."""
