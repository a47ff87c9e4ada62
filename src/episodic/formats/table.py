"""Every format. A new one is a module in `layouts` and a line here; the order does not matter."""

from __future__ import annotations

import importlib

from episodic.formats.record import Format

_LAYOUTS = (
    "native",
    "d4rl",
    "minari",
    "minari.arrow",
    "robomimic",
    "ogbench",
    "dreamer",
    "lerobot",
    "d3rlpy_before_1",
    "steps",
    "rlds",
    "diffusion_policy",
    "aloha",
    "maniskill",
    "d3rlpy",
    "dreamer_v3",
)
FORMATS: tuple[Format, ...] = tuple(
    importlib.import_module(f"episodic.formats.layouts.{module}").FORMAT for module in _LAYOUTS
)
READABLE = tuple(dict.fromkeys(record.name for record in FORMATS))
WRITABLE = {record.name: record for record in FORMATS if record.write}
