"""Python types as constraints. Each becomes a Pydantic adapter (`pydantic_internals`), which validates the answer and
gives the JSON Schema that masks follow (`schema`). Signatures and msgspec `Struct`s are first restated as `records`."""
