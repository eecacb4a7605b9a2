"""The daemon. `openai`, `anthropic` and `ollama` translate, with no I/O, between their JSON and calls of `Runtime`.

Each API is a `Translation` from a body to calls, and from their results to events. One `Exchange` runs them all, and
`maskloop batch` runs the same translations.

daemon      the process: the socket, the models, signals and draining
app         the routes, and their OpenAPI document
posts       the routes that take a body
tokenizing  /tokenize and /detokenize, which `counting` keeps off the event loop
store       the responses that a later request may refer to
calls       the calls of `maskloop.connect`, in the runtime's own terms
guard       who may ask: Host, Origin and the API key
exchange    one request: its body, its answer, and its client's leaving
state       what requests share: the models, and the count of open requests
names       which model a request means
service     one request's view of that model
"""

from typing import Final

# These defaults are not in `settings`, which is slow to import, because `maskloop --help` shows them.
HOST, PORT = "127.0.0.1", 11435
LOG_LEVEL: Final = "info"
