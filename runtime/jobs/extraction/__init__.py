"""`extract`: filling a schema from a document of any length.

job         the order of the work
splitting   cuts the document at its own boundaries, with overlap
keywords    follows a schema's references and unions
plan        which parts of the schema are merged how, and the looser schema that one piece can fill
reading     asks about one piece, and retries it smaller if that fails
loops       tells a model that loops from one that needs more room
findings    one piece's answer, with the places of its values in the document
places      finds a number or a date in a text, in any usual form
layout      checks a list against the way in which its items stand in the document
lists       puts items in order, and finds those that were read twice
merging     joins the findings into one answer
"""
