"""These need environments of their own, so they run only when they are named."""

collect_ignore_glob = ["*.py"]
