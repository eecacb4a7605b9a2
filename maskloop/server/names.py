"""Which model a request means. A name is only ever looked up among those that the operator gave."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from maskloop.errors import ArgumentError
from maskloop.server.faults import HttpError
from maskloop.wire.names import plain


class Names:
    def __init__(self, models: Sequence[tuple[str, Sequence[str]]]) -> None:
        """Takes each model's own name and its aliases. A model that is given twice, as with two adapters, keeps its own
        name only the first time. Raises `ArgumentError` if a name would be shared, or a model would have none."""
        self.listed: list[list[str]] = []
        """Each model's names, the main one first."""
        self._exact: dict[str, int] = {}
        self._short = defaultdict[str, list[int]](list)
        for index, (name, aliases) in enumerate(models):
            is_first = not any(plain(name) == plain(earlier) for earlier, _ in models[:index])
            if not (names := list(dict.fromkeys([*[name] * is_first, *aliases]))):
                raise ArgumentError(f"--model {name!r} is given twice; name the second with an --alias after it")
            for each in names:
                if self._exact.setdefault(plain(each), index) != index:
                    raise ArgumentError(f"two models have the name {each!r}; change that --alias")
            if is_first:
                self._short[plain(Path(name).name)].append(index)
            self.listed.append(names)

    def find(self, asked: str | None) -> int:
        """The model's number. With no name it is the first. A full name or an alias wins over a name's last part."""
        if not asked:
            return 0
        if (found := self._exact.get(plain(asked))) is not None:
            return found
        if len(alike := self._short.get(plain(asked), [])) == 1:
            return alike[0]
        if alike:
            full = " or ".join(repr(self.listed[index][0]) for index in alike)
            raise HttpError(404, "model_not_found", f"model {asked!r:.200} could be {full}; name one in full", "model")
        known = ", ".join(repr(name) for names in self.listed for name in names)
        message = f"model {asked!r:.200} not found; this server has {known}, and takes more names with --alias"
        raise HttpError(404, "model_not_found", message, "model")
