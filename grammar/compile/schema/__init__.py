"""From a JSON Schema to a grammar, in passes.

    reading     any draft, with its references resolved, becomes `nodes` that all mean what 2020-12 says
    cases       the logic (allOf, oneOf, not, if) is multiplied out, into cases that are lists of `facts`
    shapes      a case's facts are summed up, for one kind of value
    lowering    shapes become rules, by way of `strings`, `numbers`, `arrays` and `objects`

A rule that a pass can't express is replaced by one that allows more, and is reported as unmasked. `validation` is the
final check, and reads the same nodes. Masks may allow less than the schema, but only in the last pass: cases are
negated and compared, which is sound only if none is too narrow.
"""
