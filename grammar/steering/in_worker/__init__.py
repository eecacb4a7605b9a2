"""The half of steering that follows the grammar, and so runs in a worker: repair and closing.

With each request for masks it reviews the new tokens for broken rules, and for the room that an ending needs.

reviewer   decides whether an answer goes back, with the help of the other three
judge      finds the value that breaks a rule which masks can't enforce
repair     bans that value, or finds valid text in its place
endings    counts the tokens that it takes to end the answer
"""
