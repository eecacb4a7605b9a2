"""From a JSON Schema, a regex, GBNF or Lark to rules, and from rules to a compiled grammar.

    schema ─▶ nodes ─▶ cases ─▶ shapes ─┐
    regex ──▶ tree ──▶ automaton ───────┼─▶ rules ─▶ EBNF ─▶ xgrammar ─▶ masks
    Lark ───▶ lexemes ─▶ boundaries ────┤
    GBNF, choice ───────────────────────┘

xgrammar's own converters drop rules in silence, so it is given finished grammars, and only fills masks. Rules that
can't end are dropped, so masks have no dead ends. A rule that masks can't hold is checked afterwards. A grammar for
every order of keys would be exponential, so it only counts them, and the matcher remembers which have come. xgrammar
sees a quote as any string, and the matcher holds it to an index of the source, so no source needs a compile.

Masks are compiled at first use. Compiling them all first can hold the one compile slot for seconds, whereas a costly
mask slows only its own row.
"""
