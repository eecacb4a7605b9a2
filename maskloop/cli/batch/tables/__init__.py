"""Tables into a batch and out of it.

A row becomes a line, which is answered and saved as any other is. A table that is written is made from the input and
those records, once every row has one.
"""
