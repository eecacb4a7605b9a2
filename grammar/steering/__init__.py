"""Steering: going back in an answer and choosing again.

The model runs freely under its masks, and is sent back only when something has gone wrong. That can happen in three
ways, which are seen in two places:

    in_engine/   A mask has bent a value away from what the model meant. Seeing that takes the model's logits.
    in_worker/   A value breaks a rule that masks can't enforce (repair), or the answer is about to run out of
                 tokens (closing). Seeing those takes the grammar, which lives in a worker process.

Neither half imports the other. The engine joins them, and holds back any streamed text that either might take back.
"""
