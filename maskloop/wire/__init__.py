"""What `maskloop.connect` and the daemon say to each other.

Routers pass only OpenAI's routes, so a call is a chat completion with one more field, `maskloop`. That holds the call
in the runtime's own terms, as JSON inside a string: a router that parses a body may round its numbers and sort its
keys. The reply, or each event of a stream, has the same field. A reply without it is not an answer to the call.

constraints   a constraint as plain data, which the daemon checks as it would any other
answers       results, chunks, and the replica that gave them
codes         each error's status and code
hosts         the names that stand for this machine
names         how two names of a model are compared
"""

from typing import Any, Final

FIELD: Final = "maskloop"

Json = dict[str, Any]
