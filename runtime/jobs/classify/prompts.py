"""What the model is asked about a text. In each prompt all that is fixed comes before the text, and is computed once.

For one label the model is asked twice, and the scores are combined. The *open* question shows no labels, since a small
model that sees a list favours places in it over meaning. The *listed* question shows them all, which a label such as
"other" needs, and from which a larger model gains. For many labels, it is asked yes or no about each.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from maskloop import limits
from maskloop.runtime.jobs.classify.task import Task

_WORD_BREAK = re.compile(r"[_\s]+|(?<=[A-Za-z][a-z])(?=[A-Z][a-z])|(?<=[a-z]{2})-(?=[a-z]{2})")
_CODE = re.compile(r"[\W\d]*|[^\W\d]{0,2}\W*\d+|[a-z]|(label|class|category|cat|type|topic|code)\W*(\d+|\b[a-z])", re.I)

_LONGEST_ACRONYM = 3

_YES, _NO = "Yes", "No"
_TRIP, _TULIPS = "The train was late and the tickets cost a fortune.", "She planted tulips."
_DEMONSTRATIONS = (
    (_TRIP, "travel", _YES),
    (_TULIPS, "crime", _NO),
    (_TRIP, "music", _NO),
    (_TULIPS, "gardening", _YES),
    (_TULIPS, "cars", _NO),
    (_TRIP, "money", _YES),
)
"""These show a small model what a question looks like, and that one text can have several labels."""


class Question(NamedTuple):
    messages: list[dict[str, str]]
    answers: list[str]
    """The replies to score."""


class Prompts:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._said = _spellings(task, describes=_is_code)
        self._examples = list(self._answered_examples()) if task.many else []

    def about(self, name: str) -> str:
        """A text that has the label `name`."""
        return self._task.descriptions.get(name, self._said[name])

    def open(self, text: str) -> Question:
        """With no list to explain a label, its description is the better answer to score."""
        instructions = self._task.instructions
        ask = instructions or "What is this text about?"
        lead = "The answer is" if instructions else "The text is about"
        answers = {name: f"{lead} {said}." for name, said in _spellings(self._task, describes=lambda _: True).items()}
        turns = [(_turn(example, ask), answers[name]) for example, (name,) in self._task.examples]
        return Question(_chat(None, turns, _turn(text, ask)), list(answers.values()))

    def listed(self, text: str) -> Question:
        """Each label is shown as an answer once, before the caller's examples, so that none starts out ahead."""
        ask = "Which category fits this text best?"
        answers = {name: f"Category: {said}" for name, said in self._said.items()}
        shown = [(self.about(name), name) for name in answers] + [(said, name) for said, (name,) in self._task.examples]
        lines = "".join(f"\n- {said}{self._gloss(name, ': {}')}" for name, said in self._said.items())
        system = f"{self._task.instructions or 'Classify the text.'}\nCategories:{lines}"
        turns = [(_turn(example, ask), answers[name]) for example, name in shown]
        return Question(_chat(system, turns, _turn(text, ask)), list(answers.values()))

    def each(self, text: str) -> Iterator[Question]:
        return (self.whether(text, name) for name in self._said)

    def whether(self, text: str, name: str) -> Question:
        """The label comes after the text, so that the text too is computed only once."""
        # The balanced demonstrations come last, since a small model leans towards the latest answers.
        shown = chain(self._examples, _DEMONSTRATIONS)
        turns = [(_turn(example, f"Is this text about {topic}?"), answer) for example, topic, answer in shown]
        last = _turn(text, f"Is this text about {self._topic(name)}?")
        return Question(_chat(self._task.instructions, turns, last), [_YES, _NO])

    def _answered_examples(self) -> Iterator[tuple[str, str, str]]:
        """Each example says yes to its labels, and no to as many others: those that have been refused least."""
        refused = Counter[str]()
        for text, names in self._task.examples:
            others = sorted((name for name in self._said if name not in names), key=refused.__getitem__)
            refused.update(others := others[: max(len(names), 1)])
            for yes, no in zip_longest(names, others):
                yield from ((text, self._topic(name), answer) for name, answer in ((yes, _YES), (no, _NO)) if name)

    def _topic(self, name: str) -> str:
        return self._said[name] + self._gloss(name, " ({})")

    def _gloss(self, name: str, form: str) -> str:
        return "" if self.about(name) == self._said[name] else form.format(self.about(name))


def _spellings(task: Task, describes: Callable[[str], bool]) -> dict[str, str]:
    """Each label as the model is to read and write it: in words, or by its description where `describes` says so.

    Labels that would read the same keep their own names.
    """
    said = {name: _in_words(name) for name in task.names}
    for name, description in task.descriptions.items():
        if describes(said[name]):
            said[name] = " ".join(description.split()[: limits.SCORED_DESCRIPTION_WORDS]).rstrip(".") or name
    while shared := {spelling for spelling, count in Counter(said.values()).items() if count > 1}:
        said |= {name: name for name, spelling in said.items() if spelling in shared}
    return said


def _in_words(name: str) -> str:
    """`card_arrival`, `CARD_ARRIVAL` and `CardArrival` all become "card arrival"."""
    words = _WORD_BREAK.sub(" ", name).strip() or name
    is_constant = name.isupper() and len(name) > _LONGEST_ACRONYM
    is_camel_case = words.count(" ") > len(re.findall(r"[-_\s]", name))
    return words.lower() if is_constant or is_camel_case else words


def _is_code(words: str) -> bool:
    """Whether a label means nothing by itself, as "Q1", "B", "42" and "label 0" do."""
    return bool(_CODE.fullmatch(words))


def _turn(text: str, ask: str) -> str:
    return f'Text: "{text}"\n{ask}'


def _chat(system: str | None, turns: list[tuple[str, str]], last: str) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": system}] if system else []
    for asked, answer in turns:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": last}]
