"""Reading the pages of the docs, today's and the last release's, and running their Python."""

import ast
import re
import subprocess

import numpy as np
from support import ROOT, flat_arrays, output_of, write_hdf5

RELEASE = "fcf0180"  # the commit of 0.1.0
FRAMEWORKS = {
    "ale_py",
    "dm_env",
    "jax",
    "pettingzoo",
    "sb3",
    "stable_baselines3",
    "tensordict",
    "torch",
}
_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def current_pages():
    """The text of each page, by its path."""
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


def released_pages():
    """As `current_pages`, at the last release. It is empty where Git's history is absent."""

    def git(*arguments):
        command = ["git", "-C", ROOT, *arguments]
        return subprocess.check_output(
            command, encoding="utf-8", stderr=subprocess.DEVNULL, timeout=60
        )

    try:
        names = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return {}
    return {name: git("show", f"{RELEASE}:{name}") for name in names if name.endswith(".md")}


def libraries(block):
    """The packages that a block imports. An adapter in `episodic.integrations` counts as one."""
    names = []
    for node in ast.walk(ast.parse(block)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [package + alias.name for alias in node.names]
    return {name.removeprefix("episodic.integrations.").split(".")[0] for name in names}


def before_ray(text):
    """The page up to its first block that imports Ray, since later blocks build on that one.
    Ray reaches outside the machine unless it is started with care, so its own tests run those."""
    starts = (block.start() for block in _BLOCK.finditer(text) if "ray" in libraries(block[1]))
    return text[: next(starts, None)]


def blocks_for_ray(text):
    """The blocks that `before_ray` leaves out."""
    return _BLOCK.findall(text[len(before_ray(text)) :])


def with_code(pages, frameworks):
    """The names of the pages that have Python: with `frameworks`, those that import a framework,
    and without it, the others. The two kinds run in different environments."""
    blocks = {name: _BLOCK.findall(before_ray(text)) for name, text in pages.items()}
    return [
        name
        for name, found in blocks.items()
        if found and any(libraries(block) & FRAMEWORKS for block in found) == frameworks
    ]


def run_text(text, folder):
    """Run a page's blocks as one program in `folder`, and return how many there are."""
    blocks = _BLOCK.findall(before_ray(text))
    write_hdf5(folder / "hopper_medium-v2.hdf5", flat_arrays(200) | {"infos/qpos": np.ones(200)})
    (folder / "page.py").write_text("\n".join(blocks), "utf-8")
    output_of(["page.py"], folder)
    return len(blocks)


def run_section(page, heading, **replaced):
    """Run a page's opening blocks, then those under one heading, and return the variables.
    The `replaced` variables take the place of those that the opening blocks made."""
    opening, *sections = before_ray((ROOT / page).read_text("utf-8")).split("\n## ")
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    variables = {"__name__": "__main__"}
    exec("\n".join(_BLOCK.findall(opening)), variables)
    variables.update(replaced)
    exec("\n".join(_BLOCK.findall(section)), variables)
    return variables
