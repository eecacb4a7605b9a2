"""Random schemas and values, over so few keys and constants that they often meet."""

import re

THEMES = {"object": "ropert|equired|dependent", "array": "tems|ontains", "string": "Length|pattern$", "number": "mum"}
KEYS = ["a", "b", "c"]
SCALARS = [None, True, False, 0, 1, 2, 3, -4, 6, 1.5, -0.25, "", "a", "b", "ab", "abc", "1", "é\n"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
# Python's `re` is the oracle, so these mean the same there as in ECMA-262.
PATTERNS = ["^a", "b", r"^[ab]+$(?!\n)", "^[^a]", "[0-9]", "^(?!ab)", r"([ab])\1", "a[^b]{2}"]


def value(rng, depth=2):
    kind = rng.random() if depth else 0
    if kind < 0.45:
        return rng.choice(SCALARS)
    if kind < 0.65:
        return [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: value(rng, depth - 1) for key in rng.sample([*KEYS, "ab"], rng.randrange(4 if depth > 1 else 2))}


def schema(rng):
    """Most dwell on one kind of value, since rules about different kinds never conflict."""
    kind = rng.choice([*THEMES, "object", None])
    root = _subschema(rng, 3, THEMES.get(kind, ""), inside=False) | ({"type": kind} if kind else {})
    return root | {"$defs": {"d": _subschema(rng, 2, THEMES.get(kind, ""), inside=False, refers=False)}}


def _subschema(rng, depth, theme, *, inside, refers=True):
    def same():
        return _subschema(rng, depth - 1, theme, inside=inside, refers=refers)

    def part():
        if rng.random() < 0.15:
            return rng.random() < 0.6
        return _subschema(rng, rng.randrange(depth), rng.choice([theme, "", "type"]), inside=True, refers=refers)

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def count():
        return rng.randrange(4)

    def bound():
        return rng.choice([-4, -0.25, 0, 1, 1.5, 3, 100])

    plain = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 2)),
        "enum": lambda: some(lambda: value(rng, 1)),
        "const": lambda: value(rng, 1),
        "multipleOf": lambda: rng.choice([2, 3, 0.5, 0.25]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": keys,
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(KEYS): keys()},
    }
    plain |= dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
    plain |= {f"{end}{of}": count for end in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")}
    nested = {
        "properties": lambda: {key: part() for key in keys()},
        "patternProperties": lambda: {rng.choice(PATTERNS): part()},
        "dependentSchemas": lambda: {rng.choice(KEYS): same()},
        "prefixItems": lambda: some(part),
    }
    nested |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: some(same))
    nested |= dict.fromkeys(["not", "if", "then", "else"], same)
    nested |= dict.fromkeys(["additionalProperties", "unevaluatedProperties", "propertyNames"], part)
    nested |= dict.fromkeys(["items", "contains", "unevaluatedItems"], part)
    if refers:
        nested["$ref"] = lambda: rng.choice(["#/$defs/d", "#"] if inside else ["#/$defs/d"])
    menu = [*plain, "type", "type", "required", *([*nested, "properties", "oneOf"] * 2 if depth else [])]
    menu = [word for word in menu if re.search(f"{theme}|Of$|not|if|ref", word) or rng.random() < 0.1]
    chosen = rng.choices(menu, k=rng.randint(1, 4 if depth else 2))
    chosen += ["then", "else"][: count()] if "if" in chosen else []
    return {keyword: (plain | nested)[keyword]() for keyword in chosen}
