"""Context-free grammars over characters, for a string that must fit a Lark grammar.

An answer that is all Lark goes straight to xgrammar. Inside a string, the same characters need other spellings, and the
final check sees them decoded. So the finished grammar is read back, as `grammar`, and `writing` spells it anew.
"""
