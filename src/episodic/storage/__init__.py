"""Where steps lie. Samplers read it through `Store`, and only this package writes to it."""
