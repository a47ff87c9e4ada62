"""Loading: the structure is checked first, then each array as it is read or mapped."""

from __future__ import annotations

import functools
import io
import json
import os
import pathlib
from typing import Any, Literal

import numpy as np

from episodic.formats.native import classes, format_1, layout, linked_files
from episodic.formats.native.decoding import decode
from episodic.formats.native.file_array import FileArray, Format1Array
from episodic.formats.native.links import Links
from episodic.formats.native.manifest import Manifest
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import Array
from episodic.primitives.mapped import Unverified, map_open_file
from episodic.primitives.state import State, generator_from, in_memory, restored
from episodic.sources.columns import ALWAYS_ARRAYS, NARROW
from episodic.sources.concatenating import Member
from episodic.sources.episodes import Episodes
from episodic.storage.frames.known_file import KnownFile

_WORTH_A_READ = 512  # bytes; narrower final observations are read together, not one by one


def read(
    path: pathlib.Path,
    options: LoadOptions,
    mmap: bool | Literal["datasets"] = False,
    verify: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Any:
    """`mmap="datasets"` is `mmap=True`, but takes a file that holds only buffers too."""
    with open(path, "rb") as file:
        manifest, arrays = _structure(file, options)
        _require_fitting_options(manifest, options, mmap, folder)
        if options.fields is not None:
            manifest.keep_fields(options.wanted)
        # To read only some episodes, all are mapped, and those are copied.
        copies_some = options.episodes is not None and not mmap
        mappable = _mappable(manifest, arrays) if mmap or copies_some else set()
        options.reserve(_described(arrays[number]) for number in manifest.arrays() - mappable)

        links = _links(path, manifest, options, may_map=True, verify=verify or not mmap)
        loader = _Loader(manifest, arrays, options, links, folder)
        if mappable:
            whole_file = map_open_file(file)
            for number in sorted(mappable):
                if verify or copies_some:
                    arrays[number].verify()
                loader.loaded[number] = arrays[number].map(whole_file)
        value = loader.value(manifest.root)

    if options.episodes is None:
        return value
    chosen = value[options.chosen_indices(len(value))]
    return copied_to_memory(chosen, options) if copies_some else chosen


def read_member(path: str, options: LoadOptions, may_map: bool, verify: bool) -> Member:
    """A file's one dataset, to be joined to others. Its wide fields and its frames stay in it."""
    with open(path, "rb") as file:
        manifest, arrays = _structure(file, options)
        if not manifest.is_one_dataset():
            raise ValueError("it does not hold one Episodes, so it cannot be joined to others")
        if options.fields is not None:
            manifest.keep_fields(options.wanted)
        is_wide = tuple(array.row_bytes > NARROW for array in arrays)
        staying, needed = _plan(json.dumps([manifest.root, manifest.objects]), is_wide)
        staying = frozenset(number for number in staying if arrays[number].nbytes)
        options.reserve(_described(arrays[number]) for number in needed - staying)
        loader = _Loader(manifest, arrays, options, _links(path, manifest, options, False, verify))
        whole_file = map_open_file(file) if may_map else None
        known = KnownFile(path, os.fstat(file.fileno()))
        for number in staying:
            if verify:
                arrays[number].verify()
            array = arrays[number]
            placed = array.in_place(known) if whole_file is None else array.map(whole_file)
            loader.loaded[number] = placed
        return Member.from_state(loader.state(manifest.root["object"]))


def holds_own_dataset(path: pathlib.Path) -> bool:
    with open(path, "rb") as file:
        manifest, _ = _structure(file, LoadOptions())
    return manifest.is_one_dataset() and not manifest.links


def copied_to_memory(data: Episodes, options: LoadOptions) -> Episodes:
    """With verified copies of all that it has in files."""
    sizes = {name: stored for name, (stored, _) in data.sizes().items()}
    options.reserve(Stored(name, (size,), np.dtype(np.uint8)) for name, size in sizes.items())
    copied: Episodes = in_memory(data)
    return copied


def _mappable(manifest: Manifest, arrays: list[FileArray]) -> set[int]:
    """With the final observations that are images, which are many where episodes are short."""
    datasets, mappable = manifest.objects_of(classes.DATASET), manifest.mappable_arrays()
    finals = [number for each in datasets for number in manifest.field_arrays(each, "final")]
    return mappable.union(n for n in finals if arrays[n].row_bytes > _WORTH_A_READ)


@functools.lru_cache(4)
def _plan(structure: str, is_wide: tuple[bool, ...]) -> tuple[frozenset[int], frozenset[int]]:
    """The arrays of a file's one dataset that a join leaves in it, and all that it needs.

    The files of a folder mostly have one structure, which is therefore worked through only once.
    """
    root_node, objects = json.loads(structure)
    manifest = Manifest(layout.VERSION, root_node, objects, [])
    root = manifest.root["object"]
    fields = manifest.field_arrays(root, "steps", without=ALWAYS_ARRAYS)
    fields += manifest.field_arrays(root, "final")
    staying = {number for number in fields if is_wide[number]}
    staying |= manifest.mappable_arrays().difference(manifest.field_arrays(root, "steps"))
    return frozenset(staying), frozenset(manifest.arrays())


def _links(
    path: str | pathlib.Path, manifest: Manifest, options: LoadOptions, may_map: bool, verify: bool
) -> Links:
    if not manifest.links:
        return Links([], may_map)
    folder = pathlib.Path(path).resolve().parent
    files = [linked_files.found(each, folder, verify, _checksums) for each in manifest.links]
    place = os.path.commonpath([file.path for file in files])
    what = f"it links to {len(files):,} other file(s), at {place}"
    options.note("linked", what, "Keep them together, or convert it without --link.")
    return Links(files, may_map)


def _checksums(file: io.BufferedReader) -> list[Unverified]:
    file.seek(0)
    _, arrays = _structure(file, LoadOptions())
    return [part for array in arrays for part in array.unverified(file.name)]


def _described(array: FileArray) -> Stored:
    return Stored(array.name, (array.nbytes,), np.dtype(np.uint8))


def _require_fitting_options(
    manifest: Manifest, options: LoadOptions, mmap: bool | str, folder: object
) -> None:
    for name in ("fields", "episodes"):
        if getattr(options, name) is not None and not manifest.is_one_dataset():
            raise ValueError(f"{name}= is for a file that holds one Episodes")
    has_buffer = bool(manifest.objects_of(classes.BUFFER))
    if mmap and mmap != "datasets" and has_buffer and not manifest.objects_of(classes.DATASET):
        raise ValueError(
            "it holds a Buffer, which is written to and so cannot be mapped; pass folder= to keep "
            "its fields in files, or save buffer.episodes() and map that"
        )
    if folder is not None and not has_buffer:
        raise ValueError("folder= is for a file that holds a Buffer; for Episodes, pass mmap=True")


def _structure(file: io.BufferedReader, options: LoadOptions) -> tuple[Manifest, list[FileArray]]:
    """Everything but the arrays' own bytes, checked."""
    size = os.fstat(file.fileno()).st_size
    header = layout.Header._make(
        layout.HEADER.unpack(file.read(layout.HEADER.size).ljust(layout.HEADER.size, b"\0"))
    )
    if header.magic != layout.MAGIC:
        raise ValueError("it does not begin as episodic's format does")
    if header.version > layout.VERSION:
        raise ValueError(
            f"it has format version {header.version}, newer than the {layout.VERSION} that this "
            "release reads; upgrade episodic"
        )
    if size < max(header.file_size, layout.USER_BLOCK):
        raise ValueError(
            f"the file is incomplete: it has {size:,} bytes of "
            f"{max(header.file_size, layout.USER_BLOCK):,}"
        )
    table_size = header.num_arrays * layout.TABLE_COLUMNS * 8
    if header.version < 1 or size != header.file_size or header.table_offset + table_size > size:
        raise ValueError(layout.DAMAGED)
    file.seek(header.table_offset)
    table: Array = np.frombuffer(file.read(table_size), "<u8").reshape(-1, layout.TABLE_COLUMNS)
    if layout.structure_checksum(file, table, size) != header.checksum:
        raise ValueError(layout.DAMAGED)
    file.seek(header.manifest_offset)
    contents = json.loads(file.read(min(header.manifest_size, size)))
    if contents.get("version", 1) != header.version:  # the header's is outside the checksum
        raise ValueError(layout.DAMAGED)

    kind = Format1Array if header.version == 1 else FileArray
    arrays = [
        kind(file, description, row, options.done)
        for description, row in zip(contents["arrays"], table.tolist(), strict=True)
    ]
    links = contents.get("links", [])
    return Manifest(header.version, contents["root"], contents["objects"], links), arrays


class _Loader:
    """Makes each array and each object when it is first needed, and only once."""

    def __init__(
        self,
        manifest: Manifest,
        arrays: list[FileArray],
        options: LoadOptions,
        links: Links,
        folder: object = None,
    ) -> None:
        self._options, self._links = options, links
        self._manifest, self._arrays, self._folder = manifest, arrays, folder
        self.loaded: dict[int, Any] = {}
        self._objects: dict[int, Any] = {}
        self._format_1_states: dict[int, State] = {}

    def value(self, node: Any) -> Any:
        return decode(node, self._array, self._object, self._linked)

    def _linked(self, tag: str, link: dict[str, Any]) -> Any:
        array = self._links.checked(link["ranges"], link["shape"], link["dtype"])
        if tag == "link_bytes":
            return array
        in_memory_size = len(array) * min(array.row_bytes, NARROW)  # its rows, or keys for them
        self._options.reserve([Stored("a link", (in_memory_size,), np.dtype(np.uint8))])
        return self._links.rows(array)

    def _array(self, number: int) -> Any:
        if number not in self.loaded:
            self.loaded[number] = self._arrays[number].load()
        return self.loaded[number]

    def _object(self, number: int) -> Any:
        if number not in self._objects:
            is_buffer = self._manifest.objects[number]["class"] == classes.BUFFER
            self._objects[number] = self._buffer(number) if is_buffer else self._made(number)
        return self._objects[number]

    def _buffer(self, number: int) -> Any:
        """It reads its fields straight into its own memory, and they are verified afterwards."""
        unread = self._manifest.field_arrays(number, "steps")
        if self._manifest.version > 1:
            finals = self._manifest.field_arrays(number, "final")
            unread += [n for n in finals if self._arrays[n].row_bytes > _WORTH_A_READ]
        self.loaded |= {n: self._arrays[n] for n in unread}
        try:
            buffer = self._made(number)
        except ValueError:
            self._verify(unread)  # damage may be the true cause
            raise
        self._verify(unread)
        return buffer

    def _verify(self, numbers: list[int]) -> None:
        for number in numbers:
            self._arrays[number].verify()

    def state(self, number: int) -> State:
        """The state of an object, as this release has it."""
        tag, nodes = self._manifest.objects[number]["class"], self._manifest.state_of(number)
        state: State = self.value({"dict": nodes})
        if self._manifest.version == 1:
            self._format_1_states[number] = state
            source = self._format_1_states[nodes["source"]["object"]] if "source" in nodes else None
            state = format_1.upgraded(tag, state, source)
        return state

    def _made(self, number: int) -> Any:
        tag, state = self._manifest.objects[number]["class"], self.state(number)
        if tag == classes.GENERATOR:
            return generator_from(state)
        if tag == classes.BUFFER and self._folder is not None:
            state["folder"] = self._folder
        elif tag == classes.BUFFER:
            state.pop("folder", None)  # where we write is for the caller to say, never the file
        return restored(classes.class_of(tag), state)
