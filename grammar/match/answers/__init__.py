"""Reading an answer that masks have admitted, whole or as it grows. Nothing here needs xgrammar.

scanning     where each JSON value starts and ends
documents    where the JSON is, in a reply that may call tools
arguments    where the arguments are, in a call that isn't JSON
fields       the whole values of an answer, by their pointers
subschemas   which rules apply to a value
slots        what each position is part of
overruled    which values are not the model's own
partial      the value so far, for a stream
confidence   what the model made of each value
"""
