"""Who works when. A cell is one workload at one number of clients.

A machine's speed drifts, so the contenders take turns on small groups of requests, and the order flips for each group.
"""

import json
import statistics
import sys
from dataclasses import asdict

import jsonschema

from comparison import machine
from comparison.records import LLAMA, OTHER, OURS, STOCK, UNDRAFTED, UnfairError

ORDER = (LLAMA, OURS, OTHER, UNDRAFTED, STOCK)
"""maskloop is near the contenders that come close to it."""
LEAST_GROUP = 8
"""For several clients. With more requests than clients, new prompts arrive beside running answers."""


def group_size(clients):
    return 1 if clients == 1 else max(clients, LEAST_GROUP)


def cell(contenders, workload, clients, count, stock_count):
    """`count` is rounded up to whole groups. Stock takes `stock_count` of them, evenly spread."""
    size = group_size(clients)
    starts = range(0, count, size)
    requests = workload.requests(clients, len(starts) * size)
    stock_count = min(stock_count, len(starts)) if clients == 1 else 0
    stock_starts = {starts[(2 * index + 1) * len(starts) // (2 * stock_count)] for index in range(stock_count)}
    present = {name: contenders[name] for name in ORDER if name in contenders and (name != STOCK or stock_starts)}
    for contender in present.values():
        contender.prepare(workload.primer(), requests, clients)
    watched = {name: each.pid for name, each in present.items() if each.pid and machine.restart_peak(each.pid)}

    groups, probes = [], [machine.read_bandwidth()]
    for index, start in enumerate(starts):
        names = [name for name in present if name != STOCK or start in stock_starts]
        group, turns = requests[start : start + size], {}
        for name in reversed(names) if index % 2 else names:
            turns[name] = _judged(name, present[name].turn(group, clients), group, workload.tokenizer)
        groups.append(turns)
        probes.append(machine.read_bandwidth())
        times = (f"{name} {turns[name]['seconds']:.2f} s" for name in names)
        print(f"  {index + 1} of {len(starts)}", *times, sep="  ", file=sys.stderr)
    peaks = {name: machine.peak_bytes(pid) for name, pid in watched.items()}
    return {"groups": groups, "peak_bytes": peaks, "bandwidth": probes[0] and statistics.median(probes)}


def shared_prompt(contenders, workload, primer, rounds):
    """For each round and contender, the answers to a cold request and to a second one under the same system prompt."""
    names, found = [name for name in (LLAMA, OURS) if name in contenders], []
    for index in range(rounds):
        requests, turns = workload.cold_and_second(index), {}
        for name in reversed(names) if index % 2 else names:
            contenders[name].prepare(primer, requests, 1)
            turns[name] = _judged(name, contenders[name].turn(requests, 1), requests, workload.tokenizer)
        found.append(turns)
    return found


def _judged(name, turn, requests, tokenizer):
    """Lengths come from the text, because the contenders differ on whether a stop token counts."""
    record = asdict(turn)
    for answer, request in zip(record["answers"], requests, strict=True):
        if (answer["cached"] or 0) >= len(request.prompt) - 1:
            raise UnfairError(
                f"{name} had a whole prompt in its cache; remove repeated prompts from the file, "
                "and start llama-server afresh or with --cache-ram 0"
            )
        answer["prompt_tokens"] = len(request.prompt)
        answer["tokens"] = len(tokenizer.encode(answer["text"], add_special_tokens=False))
        answer["valid"] = None if request.schema is None else _is_valid(answer["text"], request.schema)
    return record


def _is_valid(text, schema):
    try:
        return jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text))
    except json.JSONDecodeError:
        return False
