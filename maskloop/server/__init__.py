"""The daemon. Each API translates, with no I/O, between its own JSON and calls of `Runtime`.

daemon      the process: the socket, the model, signals and draining
connection  a socket whose client has gone quiet
app         the routes, and their OpenAPI document
guard       who may ask: Host, Origin and the API key
exchange    one request: its body, its answer, and its client's leaving
service     what requests share: the runtime, the model's names, and the count of open requests
"""
