"""The requests. Only extraction comes from a file."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from comparison.records import Request

SHARED_TOKENS = 1000

REQUESTS = {
    "extraction": {1: None, 4: 40, 16: 48},
    "classification": {1: 16, 4: 24, 16: 48},
    "text": {1: 24, 4: 32, 16: 80},
    "invention": {1: 12, 4: 24, 16: 48},
    "prompt-512": {1: 8},
    "prompt-4096": {1: 3},
}
"""For each workload and number of clients. `None` is the whole file."""

TROUBLES = {
    "billing": ["I was charged twice for the {}", "the invoice for my {} shows the wrong tax"],
    "delivery": ["my {} has not arrived after two weeks", "the courier left the {} at another house"],
    "fault": ["the {} stopped working on its first day", "my {} makes a burning smell"],
    "return": ["I no longer want the {} and would like to send it back", "can I swap the {} for another colour"],
    "account": ["I can't log in to register my {}", "please change the email address that I gave for the {}"],
}
GOODS = ["kettle", "desk lamp", "printer", "toaster", "hair dryer", "monitor", "drill", "radio", "blender", "heater"]
OPENINGS = ["Hello,", "Good morning,", "Sorry to write again, but", "This is urgent:"]

FORMS = [
    "Write a long story about {}.",
    "Explain {} to a curious child, in detail.",
    "Write an essay on the history of {}.",
    "Write a letter to a friend about {}.",
    "Describe in several paragraphs what is surprising about {}.",
]
TOPICS = [
    *("lighthouses", "bread", "volcanoes", "chess", "the railways", "honey bees", "glass", "the tides"),
    *("libraries", "bicycles", "deserts", "the violin", "maps", "tea", "clocks", "bridges"),
]
PLACES = ["fishing village", "space station", "mountain town", "royal court", "city hospital", "travelling circus"]
GENRES = ["comedy", "mystery", "romance", "ghost story", "thriller", "fable", "western", "musical"]


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


STRING = {"type": "string"}
LABEL = _object(label={"enum": list(TROUBLES)})
CHARACTER = _object(name=STRING, age={"type": "integer"}, job=STRING, hobby=STRING, fear=STRING, motto=STRING)


@dataclass(frozen=True)
class Workload:
    tokenizer: Any
    tasks: list[tuple[str, dict[str, Any] | None]]
    """Each one's user text and schema."""
    max_tokens: int
    system: str | None = None

    def request(self, text, schema=None):
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": text})
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return Request(messages, prompt, schema, self.max_tokens)

    def requests(self, clients, count):
        """A tag makes each prompt new to the prompt caches. One client's first lap of the tasks needs none."""
        found = []
        for index in range(count):
            lap, place = divmod(index, len(self.tasks))
            text, schema = self.tasks[place]
            found.append(self.request(text if (clients, lap) == (1, 0) else f"({clients}.{lap}) {text}", schema))
        return found

    def primer(self):
        """Shares the system prompt with the requests, and nothing else."""
        return replace(self.request("Warm up.", _object(ready={"type": "boolean"})), max_tokens=4)

    def cold_and_second(self, round_):
        """Under a system prompt that nobody has seen. They have no schema, so the cold one pays for no compile."""
        fresh = replace(self, system=f"Desk {round_}. {self.system}", max_tokens=2)
        return [fresh.request(text) for text, _ in self.tasks[:2]]


def build(name, tokenizer, data):
    if name == "extraction":
        rows = [json.loads(line) for line in data.read_text().splitlines() if line.strip()]
        return Workload(tokenizer, [(row["prompt"], row["schema"]) for row in rows], 256)
    if name == "classification":
        return _classification(tokenizer)
    if name.startswith("prompt-"):
        return _long_prompts(tokenizer, int(name.removeprefix("prompt-")))
    if name == "text":
        return Workload(tokenizer, [(form.format(topic), None) for topic, form in _mixed(TOPICS, FORMS)], 64)
    asks = [f"Invent a character for a {genre} set in a {place}, as JSON." for genre, place in _mixed(GENRES, PLACES)]
    return Workload(tokenizer, [(ask, CHARACTER) for ask in asks], 96)


def _classification(tokenizer):
    troubles = [(label, forms[index]) for index in range(2) for label, forms in TROUBLES.items()]
    system = f"Sort each customer's message under one label: {', '.join(TROUBLES)}. Answer in JSON. Examples:\n"
    for (label, form), item in itertools.cycle(_mixed(troubles, GOODS[:5])):
        if len(tokenizer.encode(system)) >= SHARED_TOKENS:
            break
        system += f"\nMessage: {form.format(item)}.\n{json.dumps({'label': label})}\n"
    tasks = [
        (f"{opening} {form.format(item)}.", LABEL)
        for ((_, form), item), opening in zip(_mixed(troubles, GOODS[5:]), itertools.cycle(OPENINGS))
    ]
    return Workload(tokenizer, tasks, 16, system)


def _long_prompts(tokenizer, tokens):
    """Each asks for one token, and starts with its own number, so that only the chat template's opening is cached."""
    asks = [form.format(topic) for topic, form in _mixed(TOPICS, FORMS)]
    workload = Workload(tokenizer, [], 1)
    for index in range(REQUESTS[f"prompt-{tokens}"][1]):
        text = f"{tokens + index}."
        for ask in itertools.cycle(asks[index:] + asks[:index]):
            if len(workload.request(text := f"{text} {ask}").prompt) >= tokens:
                break
        workload.tasks.append((text, None))
    return workload


def _mixed(first, second):
    """Every pair, in an order in which neighbours differ in both, so that a short run is varied."""
    return [(a, second[(index + shift) % len(second)]) for shift in range(len(second)) for index, a in enumerate(first)]
