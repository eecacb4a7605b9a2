"""Reading the values of an answer, whole or as it grows. Masks have admitted the text, so nothing here validates it.

scanning     where each JSON value starts and ends
documents    where the JSON is in a reply that may call tools, and which subschemas apply to each value
slots        which part of the answer the next token belongs to
partial      the value so far, for a stream
confidence   how sure the model was of each value, and which values were overruled
"""
