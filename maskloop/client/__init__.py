"""`maskloop.connect`: the runtime's calls, answered by a daemon or by the replicas behind a router.

blocking      `connect`, and the thread that the connections of a process share
api           the async client
calls         from a call's arguments to what is sent, and from an answer's text to the caller's type
session       a client's open requests, and the replicas that have answered them
endpoint      one exchange with the server, and what is tried again
replies       what a reply means: an answer, an error, or a request that was dropped
connections   sockets and proxies
address       the URL, the model's name and the key
"""
