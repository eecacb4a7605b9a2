"""The items of a text that come out as a list, in the fixed layout and with flexible whitespace."""

import json

import maskloop

LISTS = {
    "fruits": ("I bought {}.", "apples, pears, plums, kiwis, mangoes, grapes, figs"),
    "cities": ("The tour visits {}.", "Oslo, Rome, Paris, Lima, Tokyo, Cairo"),
    "tools": ("For the job you need {}.", "hammer, saw, drill, chisel, level"),
    "languages": ("The manual comes in {}.", "French, Polish, Hindi, Korean, Dutch, Greek, Thai, Welsh"),
    "guests": ("At the dinner were {}.", "Ann, Bob, Carla, Dev, Erik, Fumi"),
    "ingredients": ("Mix {} in a bowl.", "flour, sugar, butter, eggs"),
    "scores": ("Her scores were {}.", "71, 85, 9, 100, 64"),
    "tags": ("The post is tagged {}.", "python, asyncio, testing, linux, macos"),
}
ASKS = ("List the {name}. {text}", "Extract all the {name} as JSON.\n\n{text}")


def outputs(name, kind):
    """The list alone, in an object, and of objects."""
    plain = {"type": "array", "items": {"type": kind}}
    records = {"type": "array", "items": {"properties": {"value": {"type": kind}}, "required": ["value"]}}
    return {"The whole answer": plain} | {
        title: {"properties": {name: inner}, "required": [name]}
        for title, inner in {"A field": plain, "A field, of objects": records}.items()
    }


async def run(runtime, arguments):
    found = {}
    for name, (sentence, listed) in LISTS.items():
        *first, last = items = listed.split(", ")
        for ask in ASKS:
            prompt = ask.format(name=name, text=sentence.format(f"{', '.join(first)} and {last}"))
            for title, schema in outputs(name, "integer" if last.isdigit() else "string").items():
                for whitespace in ("fixed", "flexible"):
                    output = maskloop.JsonSchema(schema, whitespace=whitespace)
                    result = await runtime.generate(prompt, output=output, max_tokens=arguments.max_tokens)
                    text = json.dumps(result.value).lower() if result.finish_reason == "stop" else ""
                    count = sum(f'"{item.lower()}"' in text or (item.isdigit() and item in text) for item in items)
                    found[title, whitespace] = found.get((title, whitespace), 0) + count
                    if arguments.wrong and count < len(items):
                        print(f"  {whitespace}, {prompt:.20}: {' '.join(result.text.split()):.200}", flush=True)
    total = len(ASKS) * sum(listed.count(",") + 1 for _, listed in LISTS.values())
    print(f"\n| Items found, of {total} | Fixed layout | Flexible |\n|---|---|---|")
    for title in dict.fromkeys(title for title, _ in found):
        print(f"| {title} | {found[title, 'fixed']} | {found[title, 'flexible']} |")
