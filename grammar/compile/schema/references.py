"""Finds what a reference names, inside one document. Nothing is ever fetched."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urljoin

from maskloop.grammar.compile.schema.documents import children, refuse
from maskloop.grammar.spec.bounds import pointer

Scope = tuple[tuple[str, str], ...]
"""For each dynamic anchor, the URI of the first resource on the way here that has it."""

_RECURSIVE = ""
"""2019-09's recursive anchor is a dynamic one with no name."""


@dataclass(frozen=True)
class Place:
    value: Any
    pointer: str
    base: str
    """The URI of the resource that holds it."""


class Document:
    def __init__(self, root: object, id_keywords: tuple[str, ...], *, refs_stand_alone: bool) -> None:
        self._id_keywords = id_keywords
        self._refs_stand_alone = refs_stand_alone
        self.root = self.inside(Place(root, "", ""))
        self._resources = {self.root.base: self.root}
        self._anchors: dict[tuple[str, str], Place] = {}
        self._dynamic: dict[str, dict[str, Place]] = defaultdict(dict)
        places = [self.root] if isinstance(root, dict) else []
        for place in places:
            self._note(place)
            places += [self.inside(place, *path) for path, _ in children(place.value)]

    def inside(self, place: Place, *path: str | int) -> Place:
        value = place.value
        for step in path:
            value = value[step]
        where = pointer(place.pointer, *path)
        return Place(value, where, _joined(place.base, self._id(value, where).partition("#")[0], where))

    def entered(self, scope: Scope, place: Place) -> Scope:
        return scope + tuple((name, place.base) for name in self._dynamic[place.base] if name not in dict(scope))

    def target(self, place: Place, keyword: str, scope: Scope) -> Place:
        """Raises `ConstraintError`."""
        reference = place.value[keyword]
        address, _, fragment = reference.partition("#")
        uri, fragment = _joined(place.base, address, place.pointer), unquote(fragment)
        if uri not in self._resources:
            refuse(
                place.pointer,
                f'"{keyword}" is {reference!r:.200}, which is outside this schema; '
                'nothing is fetched, so put it under "$defs" and refer to it as "#/$defs/Name"',
            )
        if keyword != "$ref" and fragment in self._dynamic[uri]:
            return self._dynamic[dict(scope).get(fragment, uri)][fragment]
        # Schemas are often given ids with no thought that these move the root of "#".
        found = self._find(uri, fragment) or (not address and self._find(self.root.base, fragment))
        if not found or not isinstance(found.value, dict | bool):
            refuse(place.pointer, f'"{keyword}" is {reference!r:.200}, which names no part of this schema')
        return found

    def _find(self, uri: str, fragment: str) -> Place | None:
        if fragment and not fragment.startswith("/"):
            return self._anchors.get((uri, fragment))
        place = self._resources[uri]
        for step in fragment.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(place.value, dict) and key in place.value:
                place = self.inside(place, key)
            elif isinstance(place.value, list) and key.isdecimal() and len(key) < 10 and int(key) < len(place.value):
                place = self.inside(place, int(key))
            else:
                return None
        return place

    def _note(self, place: Place) -> None:
        self._resources.setdefault(place.base, place)
        dynamic = place.value.get("$dynamicAnchor")
        for name in (self._id(place.value, place.pointer).partition("#")[2], place.value.get("$anchor"), dynamic):
            if name and isinstance(name, str):
                self._anchors.setdefault((place.base, name), place)
        if dynamic and isinstance(dynamic, str):
            self._dynamic[place.base][dynamic] = place
        if place.value.get("$recursiveAnchor") is True:
            self._dynamic[place.base][_RECURSIVE] = self._resources[place.base]

    def _id(self, value: object, where: str) -> str:
        if not isinstance(value, dict) or (self._refs_stand_alone and "$ref" in value and where):
            return ""
        return next((value[key] for key in self._id_keywords if isinstance(value.get(key), str)), "")


def _joined(base: str, address: str, where: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError as error:
        refuse(where, f"{address!r:.200} is not a URI: {error}")
