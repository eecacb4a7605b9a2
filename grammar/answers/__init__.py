"""Reading an answer that masks have admitted, whole or as it grows. Nothing here needs xgrammar.

scanning     where each JSON value starts and ends
documents    where the JSON is, in a reply that may call tools
partial      the value so far, for a stream
confidence   what the model made of each value
"""
