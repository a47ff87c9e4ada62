"""The `episodic` command."""

from episodic.cli.main import main

__all__ = ["main"]
