"""Say how much context fits in memory, and why."""

import argparse
import json
import math
import os
import re
import signal
import sys
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from maskloop.cli import flags
from maskloop.cli.text import print_lines, shown
from maskloop.errors import ArgumentError, BudgetError
from maskloop.sizing.context import Context, check_counts, output_budget
from maskloop.sizing.units import parse_bytes, show_bytes

if TYPE_CHECKING:
    from maskloop.sizing.plan import Plan

_BAR_WIDTH = 60
_KEYS = """the keys of --json, which are null where unknown:
  model, window, dtype     the model, the most tokens that it was made for,
                           and its cache's type
  context, source, label   the context, and why
  kv_bytes_per_token, kv_bytes_per_token_past_windows
                           a token's cost before and after any sliding
                           windows fill
  state_bytes, cache_bytes one request's recurrent state, and its whole cache
  weight_bytes, weights_estimated
                           the weights, and whether that comes from the
                           config alone
  memory_bytes, memory_kind, budget_bytes
                           the memory, its kind (Metal, CUDA, system, cgroup
                           or given), and the budget
  fits, warnings           whether it all fits, and a list of sentences"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _KEYS, argparse.RawDescriptionHelpFormatter
    parser.add_argument("--model", metavar="M", help="a Hugging Face name or a folder; with --ollama, its name there")
    parser.add_argument("--memory", metavar="SIZE", help="the device's memory, such as 80GiB; default: this machine's")
    parser.add_argument("--dtype", metavar="TYPE", help="the type that it runs in, such as bfloat16 or q8_0")
    flags.add_backend(parser.add_argument)
    flags.add_quantize(parser.add_argument)
    parser.add_argument("--context", type=int, metavar="N", help="this context, in place of an automatic one")
    parser.add_argument("--max-context", type=int, metavar="N", help="a cap on an automatic context")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    ollama = parser.add_argument_group("a model in Ollama")
    ollama.add_argument("--ollama", metavar="URL", help="the server, such as http://localhost:11434")
    ollama.add_argument("--offload", action="store_true", help="let the model spill: size it for system memory")
    ollama.add_argument("--prompt-tokens", type=int, metavar="N", help="the prompt that num_predict leaves room for")


def run(arguments: argparse.Namespace) -> None:
    counts = {"--context": arguments.context, "--max-context": arguments.max_context}
    check_counts(**counts, **{"--prompt-tokens": arguments.prompt_tokens})
    if arguments.context == 1:
        raise ArgumentError("--context must be 2 or more, for a prompt and an answer")
    name, plan = _plan(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends us quietly. The network's part is over.
    context = plan.context(arguments.context, arguments.max_context)
    facts = _facts(name, plan, context)
    if arguments.ollama is not None:
        prompt = arguments.prompt_tokens or 0
        facts |= {"num_ctx": facts["context"], "num_predict": output_budget(facts["context"], prompt)}
        if context and prompt >= context.tokens:
            facts["warnings"].append(f"a prompt of {prompt:,} tokens doesn't fit, and Ollama would cut it")
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return
    lines = _table(facts, plan)
    if arguments.memory and not (arguments.dtype or arguments.ollama) and plan.dtype in ("float32", "int16"):
        lines += ["", "This is as the model runs here. For a GPU elsewhere, add --dtype bfloat16."]
    print_lines(*lines)
    for warning in facts["warnings"]:
        print(shown(f"Warning: {warning}"), file=sys.stderr)


def _plan(arguments: argparse.Namespace) -> tuple[str, "Plan"]:
    from maskloop.sizing import device  # These imports are inside the command, so that --help is quick.

    memory = None if arguments.memory is None else device.Memory(parse_bytes(arguments.memory), "given")
    if arguments.ollama is not None:
        from maskloop.sizing.ollama.client import plan_ollama

        if not arguments.model:
            raise ArgumentError("--ollama needs --model, with the model's name there")
        if arguments.backend or arguments.quantize:
            flag = "--backend" if arguments.backend else "--quantize"
            raise ArgumentError(f"{flag} can't go with --ollama, which runs the model in its own way; drop one")
        name = arguments.model
        return name, plan_ollama(arguments.ollama, name, memory, arguments.dtype, offload=arguments.offload)
    if arguments.offload or arguments.prompt_tokens is not None:
        raise ArgumentError("--offload and --prompt-tokens need --ollama; maskloop itself never spills")

    from maskloop.engine.model.files import default_model, locate_config
    from maskloop.sizing.plan import plan_folder

    if re.fullmatch(r"[\w./-]+:[\w.-]+", arguments.model or "") and not os.path.lexists(arguments.model):
        raise ArgumentError(f"{arguments.model!r} looks like a model in Ollama; add --ollama http://localhost:11434")
    backend = arguments.backend and device.choose_backend(arguments.backend)
    name = default_model(backend) if arguments.model is None else arguments.model
    memory = memory or device.model_memory(backend)
    folder = locate_config(name)
    return name, plan_folder(folder, memory, arguments.dtype, strict=True, backend=backend, quantize=arguments.quantize)


def _facts(name: str, plan: "Plan", context: Context | None) -> dict[str, Any]:
    cache, budget, warnings = plan.cache, plan.budget, list(plan.warnings)
    held = cache.bytes(context.tokens) if cache and context else None
    fits = None if held is None or budget is None else held <= budget
    try:
        plan.check_fit(name)
        if cache and budget is not None and not fits:
            most = cache.fit(budget)
            warnings.append(f"the budget of {show_bytes(budget)} holds only {most:,} tokens of this context")
    except BudgetError as error:
        fits = False
        warnings.append(str(error))
    if context and plan.spills_at(context.tokens):
        fits = False
    return {
        "model": name,
        "context": context and context.tokens,
        "source": context and context.source,
        "label": context and context.label,
        "window": plan.window,
        "dtype": plan.dtype,
        "kv_bytes_per_token": cache and cache.bytes_per_token,
        "kv_bytes_per_token_past_windows": cache and cache.growth(math.inf),
        "state_bytes": cache and cache.state_bytes,
        "cache_bytes": held,
        "weight_bytes": plan.weights and plan.weights.bytes,
        "weights_estimated": plan.weights and plan.weights.estimated,
        "memory_bytes": plan.memory and plan.memory.total,
        "memory_kind": plan.memory and plan.memory.kind,
        "budget_bytes": budget,
        "fits": fits,
        "warnings": warnings,
    }


def _table(facts: dict[str, Any], plan: "Plan") -> list[str]:
    memory, weights, cache = plan.memory, plan.weights, plan.cache
    rows: dict[str, object] = {"Model": facts["model"], "Window": plan.window and f"{plan.window:,} tokens"}
    if not plan.cloud:
        free = f", {show_bytes(memory.free)} free" if memory and memory.free is not None else ""
        rows["Memory"] = memory and f"{show_bytes(memory.total)} ({memory.kind}{free})"
        rows["Weights"] = weights and show_bytes(weights.bytes) + " (estimated)" * weights.estimated
        share = memory and f"{memory.usable / memory.total:.0%} of the memory, less the weights"
        rows["Budget"] = None if plan.budget is None else f"{show_bytes(plan.budget)} for caches: {share}"
        rows["A token"] = cache and f"{cache.bytes_per_token:,} bytes in {plan.dtype}"
    if cache and cache.growth(math.inf) < cache.bytes_per_token:
        rows["A token"] = f"{rows['A token']}; {cache.growth(math.inf):,} past the sliding window"
    if cache and cache.state_bytes:
        rows["State"] = f"{show_bytes(cache.state_bytes)} for each request"
    rows["Context"] = facts["context"] and f"{facts['context']:,} tokens ({facts['source']}): {facts['label']}"
    lines = [f"{key:<9}{value or 'unknown'}" for key, value in rows.items()]
    if memory and weights and (held := facts["cache_bytes"]):
        left = memory.total - weights.bytes - held
        rest = f". headroom {show_bytes(left)}" if left >= 0 else f"over by {show_bytes(-left)}"
        legend = f"# weights {show_bytes(weights.bytes)}   = cache {show_bytes(held)}   {rest}"
        lines += ["", _bar(weights.bytes, held, max(left, 0)), f" {legend}"]
    if facts.get("num_ctx"):
        lines += ["", f'Recommended options: {{"num_ctx": {facts["num_ctx"]}, "num_predict": {facts["num_predict"]}}}']
    return lines


def _bar(*parts: int) -> str:
    """A bar of weights, cache and headroom. Each part that is not zero gets a mark, however small it is."""
    spare = _BAR_WIDTH - sum(map(bool, parts))
    ends = [0, *(round(spare * end / sum(parts)) for end in accumulate(parts))]
    widths = [end - start + bool(part) for (start, end), part in zip(pairwise(ends), parts, strict=True)]
    return f"[{''.join(mark * width for mark, width in zip('#=.', widths, strict=True))}]"
