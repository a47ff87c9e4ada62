"""Where steps lie. Samplers read them through `Store`, and a buffer changes them through `Ring`."""
