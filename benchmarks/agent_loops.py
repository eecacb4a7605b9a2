"""How often an agent's loop, which calls a tool and then gives a typed answer, ends within four turns and is right.

Each framework runs each task of tests/support/agents.py against a daemon, with no sampling settings of its own unless
--temperature is given. An answer is right if it equals the task's, whatever its case; only the tool can tell it.
"""

import argparse
import asyncio
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import agents, daemons


async def measure(url, arguments):
    sampling = {} if arguments.temperature is None else {"temperature": arguments.temperature}
    for framework in agents.FRAMEWORKS:
        turns, right = Counter(), 0
        for task in agents.TASKS * arguments.rounds:
            try:
                answer, count = await framework(url, arguments.model, task, **sampling)
            except Exception as error:  # Each framework has an error of its own for a loop that runs out of turns.
                print(f"  {task.question} {type(error).__name__}: {error!s:.200}", flush=True)
                continue
            turns[count] += 1
            right += (is_right := repr(answer).lower() == repr(task.expected).lower())
            if not is_right:
                print(f"  {task.question} {answer!r} in {count} turn(s)", flush=True)
        name, runs = framework.__name__, len(agents.TASKS) * arguments.rounds
        print(f"{name}: {turns.total()} of {runs} ended, {right} right; by turns {dict(turns)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--temperature", type=float)
    arguments = parser.parse_args()
    with daemons.running(arguments.model) as daemon:
        asyncio.run(measure(daemon.url, arguments))


if __name__ == "__main__":
    main()
