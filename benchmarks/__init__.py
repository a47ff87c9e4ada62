"""Side-by-side timings of episodic and its peers. Run them with `make bench`."""
