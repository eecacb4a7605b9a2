"""Tool calls, as one grammar for the whole reply.

frames        the text around a call, and its parts that vary
formats       how a model writes a call, and the formats that are known by name
derivation    a format, worked out from a chat template's own text
history       what a chat template can show, and earlier calls made ready for it
declarations  the tools of a request
offer         what a request allows: a `GrammarSpec` of the kind "tools"
lowering      the offer as a grammar                                     in a worker
strings       arguments that are written with no quotes or escapes       in a worker
pythonic      values that are spelt as Python spells them                in a worker
parsing       the final check, which gives the calls                     in a worker
reader        tells what the model says from its calls, as they come     in the caller's process
"""
