"""Finds where Pydantic looks for each field of a record. Its own JSON Schema may name a key that it never reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic.json_schema import JsonSchemaValue

from maskloop import limits
from maskloop.errors import ConstraintError
from maskloop.grammar.compile.schema.documents import EXTENSION

Path = tuple[str | int, ...]


def paths(fields: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Path]:
    """Where to write each field, given its core schema and the record's core config. A plain key is preferred, but
    Pydantic takes the first place that has a value, so an earlier place is used if another field's value may fill
    it."""
    tried = {name: _lookups(name, schema.get("validation_alias"), config) for name, schema in fields.items()}
    liked = {name: next((path for path in each if len(path) == 1), each[0]) for name, each in tried.items()}
    written = {path[0] for path in liked.values()}
    return {
        name: next(path for path in each if path == liked[name] or path[0] in written) for name, each in tried.items()
    }


def indices(used: Collection[int]) -> list[int]:
    """The indices of the shortest list in which each of `used`, positive or negative, has an item of its own."""
    return [*range(max(used) + 1), *range(min(used), 0)]


def _lookups(name: str, alias: Any, config: Mapping[str, Any]) -> list[Path]:
    if alias is None or config.get("validate_by_alias") is False:
        return [(name,)]
    choices = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    return [*map(tuple, choices), *[(name,)] * bool(config.get("validate_by_name"))]


@dataclass
class AliasTree:
    """A value in a record's JSON: the schemas of the fields that read it whole, and its own keys or items."""

    schemas: list[JsonSchemaValue] = field(default_factory=list)
    inside: dict[Any, "AliasTree"] = field(default_factory=dict)
    required: bool = False

    def add(self, path: Path, schema: JsonSchemaValue, *, required: bool) -> None:
        branch = self
        for step in path:
            if isinstance(step, int) and abs(step) > limits.ALIAS_INDEX:
                raise ConstraintError(
                    f"the alias path {list(path)} has an index past the limit of {limits.ALIAS_INDEX:,}; "
                    "read the whole list into a field"
                )
            if branch.inside and type(step) is not type(next(iter(branch.inside))):
                raise ConstraintError(
                    f"the alias path {list(path)} and another take one value for both a list and an object; change one"
                )
            branch = branch.inside.setdefault(step, AliasTree())
            branch.required |= required
        branch.schemas.append(schema)

    def object(self) -> JsonSchemaValue:
        made = {"type": "object", "properties": {key: branch.schema() for key, branch in self.inside.items()}}
        required = [key for key, branch in self.inside.items() if branch.required]
        return made | {"required": required} if required else made

    def schema(self) -> JsonSchemaValue:
        parts = list(self.schemas)
        if self.inside:
            parts.append(self._array() if isinstance(next(iter(self.inside)), int) else self.object())
        return parts[0] if len(parts) == 1 else {"allOf": parts}

    def _array(self) -> JsonSchemaValue:
        back = min(self.inside) < 0
        # An index from the end has a known place only if the length is fixed, which another field may not want.
        branches = [self.inside.get(index) for index in indices(self.inside) if index >= 0 or not self.schemas]
        made: JsonSchemaValue = {"type": "array"}
        if branches:
            made["prefixItems"] = [branch.schema() if branch else {} for branch in branches]
        needed = [index + 1 if index >= 0 else -index for index, branch in self.inside.items() if branch.required]
        if back and not self.schemas:
            return made | {"minItems": len(branches), "maxItems": len(branches)}
        if needed:
            made["minItems"] = max(needed)
        return made | {EXTENSION: {"validator": "validation_alias"}} if back else made
