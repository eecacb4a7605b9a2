"""Anthropic's Messages API.

requests    a body's fields, as the runtime's options
blocks      its messages and their blocks, as turns
tools       which of its tools the model is offered
signatures  what a thinking block's signature holds
answers     the reply, whole or as events
"""
