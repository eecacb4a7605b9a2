"""A run's raw results as Markdown tables. A cell is empty where nothing was measured."""

import statistics

from comparison import ratios
from comparison.records import LLAMA, OTHER, OURS, STOCK, UNDRAFTED

TOKENS_A_PASS = 3
SECOND_REQUEST_SOONER = 10
DRAFTS_MAY_COST = 0.03
LEAST_RATIOS = {
    ("extraction", 1, STOCK): 20,
    ("extraction", 1, LLAMA): 1.5,
    ("extraction", 4, LLAMA): 1.2,
    **{("text", clients, LLAMA): 0.9 for clients in (1, 4, 16)},
}
QUANTISED_RATIOS = {
    ("prompt-512", 1, LLAMA): 1.3,
    ("prompt-4096", 1, LLAMA): 1.3,
    ("text", 1, LLAMA): 1.0,
    ("extraction", 1, LLAMA): 2.5,
    ("extraction", 4, LLAMA): 2.0,
}


def render(run):
    probes = [each / 1e9 for each in _known(run["cells"], "bandwidth")]
    weights = ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in run["weight_bytes"].items())
    about = f"{run['model']} ({weights}), {run['threads']} threads"
    about += ", streamed." if run["streamed"] else ", not streamed."
    if probes:
        about += f" Read bandwidth: {min(probes):.1f} to {max(probes):.1f} GB/s, as the median in each cell."
    tables = [
        _table(
            "Workload | Clients | Contender | Requests | First token, ms | Total, ms | Requests a second | Tokens"
            " | Tokens a pass | Prompt cached | Valid | Peak MiB | Share of bandwidth",
            _measures(run),
        ),
        _table(
            "Workload | Clients | maskloop against | Per request | Per token | The lesser | 95% interval"
            " | Tokens, ours / theirs | Same text",
            _comparisons(run),
        ),
        _table("Shared prompt | Cold, ms | Second, ms | Sooner | Tokens cached", _shared_prompt(run)),
        _table("Target | Needed | Measured | Verdict", _targets(run)),
    ]
    return "\n\n".join([about, *filter(None, tables)])


def _measures(run):
    for cell in run["cells"]:
        limit = cell["bandwidth"]
        for name in (OURS, OTHER, UNDRAFTED, LLAMA, STOCK):
            if not (turns := _turns(cell["groups"], name)):
                continue
            answers = _answers(turns)
            seconds = sum(turn["seconds"] for turn in turns)
            valid, peak = _known(answers, "valid"), cell["peak_bytes"].get(name)
            rate = _quotient(turns, "passes", "seconds")
            yield (
                *(cell["workload"], cell["clients"], name, len(answers)),
                _milliseconds(statistics.median, _known(answers, "first_token")),
                _milliseconds(statistics.fmean, _known(answers, "seconds")),
                f"{len(answers) / seconds:.3g}",
                f"{sum(_known(answers, 'tokens')):,}",
                _shown(_quotient(answers, "sampled", "passes"), ".2f"),
                _shown(_quotient(answers, "cached", "prompt_tokens"), ".0%"),
                f"{sum(valid)} of {len(valid)}" if valid else "",
                _shown(peak and peak / 2**20, ",.0f"),
                _shown(limit and rate and rate * run["weight_bytes"][name] / limit, ".0%"),
            )


def _comparisons(run):
    for cell, other, ratio in _ratios(run):
        yield (
            *(cell["workload"], cell["clients"], other),
            *(f"{ratio.per_request:.2f}", f"{ratio.per_token:.2f}", f"**{ratio.claimed:.2f}**"),
            "{:.2f} to {:.2f}".format(*ratio.interval) if ratio.interval else "",
            "{:,} / {:,}".format(*ratio.tokens),
            f"{ratio.same} of {ratio.requests}",
        )


def _shared_prompt(run):
    for name in (OURS, LLAMA):
        if times := _cold_and_second(run, name):
            second = _turns(run["shared_prompt"], name)[-1]["answers"][1]
            cached = f"{second['cached']:,} of {second['prompt_tokens']:,}"
            yield name, *(f"{each * 1e3:,.0f}" for each in times), f"{times[0] / times[1]:.1f}", cached


def _targets(run):
    for cell in run["cells"]:
        rate = _quotient(_answers(_turns(cell["groups"], OURS)), "sampled", "passes")
        if rate and (cell["workload"], cell["clients"]) == ("extraction", 1):
            yield "extraction, 1: tokens a pass", TOKENS_A_PASS, f"{rate:.2f}", _verdict(rate, TOKENS_A_PASS)
    for cell, other, ratio in _ratios(run):
        workload, clients = cell["workload"], cell["clients"]
        least = (QUANTISED_RATIOS if run["quantize"] else LEAST_RATIOS).get((workload, clients, other))
        if other == UNDRAFTED and (workload, clients) == ("extraction", 1):
            same = f"{ratio.same} of {ratio.requests}"
            yield f"extraction, 1: same text as {other}", "all", same, _verdict(ratio.same, ratio.requests)
        if other == UNDRAFTED and (workload == "text" or clients == 16):
            least = 1 / (1 + DRAFTS_MAY_COST)
        if least:
            verdict = _verdict(ratio.claimed, least)
            if not ratio.interval:
                verdict += ", with no interval"
            elif ratio.interval[0] < least <= ratio.interval[1]:
                verdict += ", within noise"
            yield f"{workload}, {clients}: speed against {other}", f"{least:.3g}", f"{ratio.claimed:.3f}", verdict
    if times := _cold_and_second(run, OURS):
        sooner, least = times[0] / times[1], SECOND_REQUEST_SOONER
        yield "shared prompt: second request sooner", least, f"{sooner:.1f}", _verdict(sooner, least)


def _ratios(run):
    for cell in run["cells"]:
        for other in (OTHER, UNDRAFTED, LLAMA, STOCK):
            if ratio := ratios.against(cell, other):
                yield cell, other, ratio


def _cold_and_second(run, name):
    """Median times to the first token."""
    rounds = [_known(turn["answers"], "first_token") for turn in _turns(run["shared_prompt"], name)]
    return [statistics.median(times) for times in zip(*(each for each in rounds if len(each) == 2), strict=True)]


def _turns(groups, name):
    return [group[name] for group in groups if name in group]


def _answers(turns):
    return [answer for turn in turns for answer in turn["answers"]]


def _known(records, key):
    return [record[key] for record in records if record[key] is not None]


def _quotient(records, above, below):
    records = [record for record in records if record[above] is not None and record[below]]
    return sum(_known(records, above)) / sum(_known(records, below)) if records else None


def _verdict(value, least):
    return "met" if value >= least else "**missed**"


def _milliseconds(average, times):
    return f"{average(times) * 1e3:,.0f}" if times else ""


def _shown(value, style):
    return "" if value is None else format(value, style)


def _table(heading, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([f"| {heading} |", "|" + "---|" * (heading.count("|") + 1), *lines]) if lines else ""
