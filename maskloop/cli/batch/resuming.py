"""Which records of earlier runs still count: those whose line is still in the input, and whose model is today's."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from maskloop.cli.batch import records
from maskloop.cli.batch.files import DROP, OutputFile
from maskloop.cli.batch.lines import Line
from maskloop.cli.batch.progress import Tally, counted_as
from maskloop.cli.batch.records import Ending, Origin, SavedRecord
from maskloop.cli.batch.scratch import Scratch
from maskloop.engine.model.files import locate_adapter
from maskloop.engine.model.fingerprint import WEIGHTS, fingerprint
from maskloop.errors import ModelError


class RecordMatcher:
    """Pairs each record of earlier runs with one of today's lines that has its digest. Records are known by their
    offset in the file, which only `save` changes."""

    def __init__(self, target: OutputFile, retry: Collection[Ending] = (), others: Collection[Origin] = ()) -> None:
        """Records that ended in a way to `retry`, or that one of the `others` wrote, are dropped."""
        self.tally = Tally()
        """How the records that lines have claimed ended."""
        self.origins: Counter[Origin] = Counter()
        """How many of the answers that are kept each model wrote."""
        self._target = target
        self._generations: set[int | None] = set()
        # `written` is the line's number in the file. `line` is the one that it will get, and is null until then.
        self._index = Scratch(
            "CREATE TABLE records (start INTEGER PRIMARY KEY, digest, generation, ending, written, line)"
        )
        for start, record in target.records():
            is_dropped = record.ending in retry or record.origin in others
            known = record.digest.encode(errors="replace"), record.generation, record.ending, record.line
            self._index.run(
                "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", start, *known, DROP if is_dropped else None
            )
            self._generations.add(record.generation)
            if record.origin and not is_dropped:
                self.origins[record.origin] += 1
        self._index.run("CREATE INDEX unclaimed ON records (digest, written) WHERE line IS NULL")

    def claim(self, line: Line) -> int | None:
        """Gives the line a record that has its digest, and returns that record's offset if there was one."""
        # Equal lines claim in order, and so keep their numbers.
        query = "SELECT start, ending FROM records WHERE digest = ? AND line IS NULL {} ORDER BY written"
        found = self._index.run(query.format(""), line.digest.encode())
        for generation, digest in line.earlier_digests.items():
            if not found and generation in self._generations:
                found = self._index.run(query.format("AND generation = ?"), digest.encode(), generation)
        if not found:
            return None
        start, ending = found
        self._index.run("UPDATE records SET line = ? WHERE start = ?", line.number, start)
        self.tally[counted_as(ending, line.constrained)] += 1
        return int(start)

    def orphans(self) -> tuple[int, SavedRecord] | None:
        """How many answers no line has claimed, and the first. An unclaimed error is not worth keeping."""
        count, start = self._index.run(
            "SELECT count(), min(start) FROM records WHERE line IS NULL AND ending != 'error'"
        )
        first = records.read(self._target.record_at(start)) if count else None
        return (count, first) if first else None

    def drop_unclaimed(self) -> None:
        self._index.run("UPDATE records SET line = ? WHERE line IS NULL", DROP)

    def save(self) -> None:
        """Writes the changes. Call it only once, since dropping a record moves those after it."""
        self._target.mend()
        if self._index.run("SELECT 1 FROM records WHERE line != written"):
            numbers = self._index.rows("SELECT coalesce(line, written) FROM records ORDER BY start")
            self._target.rewrite(number for (number,) in numbers)


class ChosenModel:
    """The model that the flags name. One output file must never hold the answers of two models, and a name doesn't
    identify one: a folder has many spellings, a hub branch moves, and training overwrites an adapter. So records store
    a fingerprint of the model's files, and what goes into it must never change."""

    def __init__(self, name: str, revision: str | None, adapter: str | None, quantize: int | None) -> None:
        self.name, self._revision, self._adapter, self._quantize = name, revision, adapter, quantize

    def origin(self, folder: Path) -> Origin:
        """The origin of the answers that the files in `folder` give. Raises `ModelError`."""
        adapter = None if self._adapter is None else _folder(self._adapter)
        commit = None if _folder(self.name) else folder.name  # The hub's cache names each folder for its commit.
        return Origin(self.name, commit, self._adapter, fingerprint(folder, adapter), self._quantize)

    def others(self, origins: Collection[Origin], folder: Path | None = None) -> set[Origin]:
        """The origins that are not this model. With no `folder` it looks on this disk, or else goes by names."""
        folder = folder or _on_disk(self.name, self._revision)
        fingerprinted = {each for each in origins if each.fingerprint}
        if fingerprinted and folder and self.has_its_adapter():
            own = self.origin(folder).fingerprint
            others = {each for each in fingerprinted if each.fingerprint != own}
        else:
            others = {each for each in fingerprinted if not self.is_named_as(each)}
        # Records with no fingerprint name only a model, and one file may hold those of several.
        named = set(origins) - fingerprinted
        is_known = any(each.model == self.name for each in named) or any(_is_at(each.model, folder) for each in named)
        others |= {each for each in origins if each.quantize != self._quantize}
        return others if is_known else others | named

    def may_be(self, origin: Origin) -> bool:
        """Whether `origin` may prove to be this model. The hub's names ignore case, and a branch hides its commit."""
        return origin.model.lower() == self.name.lower() and self._is_changed_as(origin)

    def is_named_as(self, origin: Origin) -> bool:
        is_its_revision = self._revision is None or (origin.revision or "").startswith(self._revision)
        return origin.model == self.name and self._is_changed_as(origin) and is_its_revision

    def _is_changed_as(self, origin: Origin) -> bool:
        return (origin.adapter, origin.quantize) == (self._adapter, self._quantize)

    def has_its_adapter(self) -> bool:
        with suppress(ModelError):
            return self._adapter is None or locate_adapter(self._adapter).is_dir()
        return False

    def __str__(self) -> str:
        return str(Origin(self.name, self._revision, self._adapter, None, self._quantize))


def _is_at(name: str, folder: Path | None) -> bool:
    """Whether the model of this name has the same files as the one in `folder`."""
    if folder is None or (found := _on_disk(name, None)) is None:
        return False
    return fingerprint(found) == fingerprint(folder)


def _folder(name: str) -> Path | None:
    with suppress(OSError, RuntimeError, ValueError):
        if (path := Path(name).expanduser()).is_dir():
            return path
    return None


def _on_disk(name: str, revision: str | None) -> Path | None:
    """The model's folder, if its weights are here already. It never asks the hub."""
    if folder := _folder(name):
        return folder if revision is None else None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str) and any(Path(config).parent.glob(WEIGHTS)):
            return Path(config).parent
    return None
