"""From a JSON Schema, a regex, GBNF or Lark to rules, and from rules to a compiled grammar."""
