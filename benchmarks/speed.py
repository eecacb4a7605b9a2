r"""maskloop against stock mlx-lm with xgrammar and against llama-server, in turns on the same requests.

The extraction file has a `prompt`, a `schema` and an `expected` value on each line. Tables go to standard output and
progress to standard error. These commands, in llama.cpp's source, give the figures in docs/benchmarks.md.
Flash attention slows the peer's classification, hence the second server.

    cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
      -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
    cmake --build build -j2 --target llama-server
    python convert_hf_to_gguf.py MODEL_FOLDER --outtype bf16 --outfile model.gguf
    flags="-m model.gguf -t 2 -np 16 -c 20480 -no-kvu --cache-ram 0 -lm none"
    flags+=" --metrics --slot-save-path $(mktemp -d)"
    build/bin/llama-server $flags -fa on --port 8080 &
    build/bin/llama-server $flags -fa off --port 8081 &
    .venv/bin/python benchmarks/speed.py extraction.jsonl --scale 0.66 --contenders maskloop llama-server \
      --workloads extraction classification invention text \
      --llama http://127.0.0.1:8080 --llama-for classification http://127.0.0.1:8081

The quantised runs have `--scale 0.33` and every second extraction prompt. Their servers have `-fa on -np 4 -c 4096`, or
`-np 1 -c 4352` for the long prompt.

To keep it fair:

- Contenders have their own processes, and take turns on small groups of requests, in alternating order.
- Both get the same prompt tokens, token limit and JSON layout, decode greedily, and stream. No prompt is sent twice.
- Compiles are timed, but not llama-server's conversion of a schema to a grammar. Only maskloop's times include
  tokenising, and only llama-server's include HTTP.
"""

import argparse
import json
import math
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from comparison import machine, report, turns, workloads
from comparison.contenders import Maskloop, Stock
from comparison.llama import Llama
from comparison.process import Process
from comparison.records import LLAMA, OTHER, OURS, STOCK, UNDRAFTED, UnfairError
from defaults import MODEL


def parse():
    names = list(workloads.REQUESTS)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", nargs="?", type=Path, help='for extraction: JSON lines, each with a "prompt" and a "schema"')
    add("--model", default=MODEL)
    add("--quantize", type=int, choices=(8, 4), help="maskloop's setting; give llama-server Q8_0 or Q4_0")
    add("--llama", metavar="URL", help="a llama-server with the same model, such as http://127.0.0.1:8080")
    add("--llama-for", nargs=2, action="append", default=[], metavar=("WORKLOAD", "URL"), help="one with faster flags")
    add("--other", type=Path, metavar="CHECKOUT", help="another version of maskloop, with its kernel built in place")
    add("--out", type=Path, default=Path("speed.json"), help="the raw results, written again after each cell")
    add("--report", type=Path, metavar="FILE", help="print the tables of an earlier run, and run nothing")
    add("--workloads", nargs="*", choices=names, default=names)
    add("--clients", nargs="+", type=int, choices=(1, 4, 16), default=(1, 4, 16))
    add("--contenders", nargs="+", choices=turns.ORDER, help="default: all that are available")
    add("--scale", type=float, default=1, help="multiplies the requests in each cell, but for the file at one client")
    add("--requests", type=int, help="in each cell, in place of its own number")
    add("--max-tokens", type=int, help="in place of each workload's own limit")
    add("--stock", type=int, default=6, metavar="N", help="extraction requests for stock; it gets one of each other")
    add("--stock-workloads", nargs="+", choices=names, default=names)
    add("--shared-rounds", type=int, default=3, help="of a cold and a second request under a long prompt")
    add("--no-stream", action="store_true", help="wait for whole answers, which leaves out the first token's time")
    arguments = parser.parse_args()
    given = {LLAMA: arguments.llama, OTHER: arguments.other}
    arguments.contenders = arguments.contenders or [name for name in turns.ORDER if given.get(name, True)]
    if OTHER in arguments.contenders and not arguments.other:
        parser.error(f"{OTHER} needs --other CHECKOUT")
    if LLAMA in arguments.contenders and not (arguments.llama or "").startswith("http://"):
        parser.error("llama-server needs --llama http://HOST:PORT")
    if unknown := dict(arguments.llama_for).keys() - set(names):
        parser.error(f"--llama-for names no workload with {min(unknown)!r}")
    if "extraction" in arguments.workloads and not (arguments.report or (arguments.data and arguments.data.is_file())):
        parser.error("extraction needs its file; give it, or leave that out of --workloads")
    if any(size is not None and size <= 0 for size in (arguments.scale, arguments.requests, arguments.max_tokens)):
        parser.error("--scale, --requests and --max-tokens must be above 0")
    return arguments


def tokenizer_of(model):
    """The contenders' processes import this module, and must not hold transformers because of it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def makers(arguments):
    streamed = not arguments.no_stream
    settings = {"quantize": arguments.quantize} if arguments.quantize else {}
    every = {
        LLAMA: partial(Llama, arguments.llama, streamed),
        OURS: partial(Maskloop, arguments.model, streamed, **settings),
        OTHER: partial(Maskloop, arguments.model, streamed, arguments.other and arguments.other.resolve()),
        UNDRAFTED: partial(Maskloop, arguments.model, streamed, drafts=False, **settings),
        STOCK: partial(Stock, arguments.model),
    }
    return {name: make for name, make in every.items() if name in arguments.contenders}


def start(stack, name, make, primer):
    print(f"starting {name}", file=sys.stderr)
    process = stack.enter_context(closing(Process(name, make)))
    process.prepare(primer, [], 1)
    process.turn([primer], 1)
    return process


def measure(arguments):
    tokenizer = tokenizer_of(arguments.model)
    run = {"model": arguments.model, "quantize": arguments.quantize, "threads": machine.threads()}
    run |= {"streamed": not arguments.no_stream, "command": sys.argv[1:], "cells": [], "shared_prompt": []}
    primer = workloads.build("text", tokenizer, None).primer()
    with ExitStack() as stack:
        contenders = {name: start(stack, name, make, primer) for name, make in makers(arguments).items()}
        urls = dict(arguments.llama_for if LLAMA in contenders else ())
        peers = {url: start(stack, LLAMA, partial(Llama, url, run["streamed"]), primer) for url in set(urls.values())}
        run["weight_bytes"] = {name: each.weight_bytes for name, each in contenders.items()}
        for name in dict.fromkeys(arguments.workloads):
            workload = workloads.build(name, tokenizer, arguments.data)
            workload = replace(workload, max_tokens=arguments.max_tokens or workload.max_tokens)
            stock_count = (arguments.stock if name == "extraction" else 1) if name in arguments.stock_workloads else 0
            present = contenders | ({LLAMA: peers[urls[name]]} if name in urls else {})
            for clients in sorted(set(arguments.clients) & workloads.REQUESTS[name].keys()):
                print(f"{name}, {clients} at a time", file=sys.stderr)
                usual = workloads.REQUESTS[name][clients]
                count = arguments.requests or (math.ceil(usual * arguments.scale) if usual else len(workload.tasks))
                cell = {"workload": name, "clients": clients}
                run["cells"].append(cell | turns.cell(present, workload, clients, count, stock_count))
                arguments.out.write_text(json.dumps(run))
        if run["streamed"]:
            workload = workloads.build("classification", tokenizer, None)
            run["shared_prompt"] = turns.shared_prompt(contenders, workload, primer, arguments.shared_rounds)
    arguments.out.write_text(json.dumps(run))
    return run


def main():
    arguments = parse()
    try:
        print(report.render(json.loads(arguments.report.read_text()) if arguments.report else measure(arguments)))
    except UnfairError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
