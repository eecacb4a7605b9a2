"""Python types as constraints.

Every type becomes a Pydantic adapter (`pydantic_internals`), which both validates the answer and gives the JSON
Schema that masks follow (`schema`). A function's signature and a msgspec `Struct` are first restated as `records`.
"""
