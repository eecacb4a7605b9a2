"""/v1/responses, whose conversations are lists of items.

request       the body, and the whole conversation that it stands for
items         the items of a conversation, as messages
tools         the API's many kinds of tools, as the runtime's one kind
built_ins     the tools that the API defines and the client runs
answer        the response and its events
output        one item of a response
stored        what a caller may ask of the store
input_tokens  the route that only counts
"""
