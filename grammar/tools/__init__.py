"""Tool calls, as one grammar for the whole reply.

formats       how each family of models writes a call
history       what a chat template can show, and earlier calls made ready for it
declarations  the tools of a request
offer         what a request allows: a `GrammarSpec` of the kind "tools"
lowering      the offer as a grammar                                     in a worker
strings       arguments that are written with no quotes or escapes       in a worker
parsing       the final check, which gives the calls                     in a worker
reader        tells what the model says from its calls, as they come     in the caller's process
"""
