"""What a model's chat template can show, and earlier calls and results made ready for it.

Most templates show no ids, so a model can tell which call a result answers only by its place. `paired` therefore puts
each result where its call says, and the other functions here take a conversation in that order.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import count, groupby, pairwise, takewhile
from typing import Any

from maskloop.errors import ArgumentError, ConstraintError
from maskloop.grammar.spec import bounds
from maskloop.grammar.tools.formats import CallFormat
from maskloop.grammar.tools.frames import call_id, filled
from maskloop.process import throttle
from maskloop.types import ToolCall


class Gap(Flag):
    """A kind of conversation that a template raises at, or drops. Samples of each are tried when the model loads."""

    NONE = 0
    HISTORY = auto()
    SYSTEM = auto()
    SYSTEM_UNLESS_USER_ENDS = auto()
    LATER_SYSTEM = auto()
    OTHER_ROLES = auto()
    TWO_USERS = auto()
    TWO_ASSISTANTS = auto()
    ASSISTANT_FIRST = auto()
    NO_USER = auto()
    EMPTY_REPLY = auto()
    LONE_RESULT = auto()
    CALLS = auto()
    SEVERAL_CALLS = auto()
    TEXT_WITH_CALL = auto()
    TEXT_BEFORE_CALL = auto()
    UNANSWERED_CALL = auto()
    USER_AFTER_RESULT = auto()


@dataclass(frozen=True)
class Dialect:
    calls: CallFormat | None = None
    """The model's own format for tool calls, if it has one."""
    gaps: Gap = Gap.CALLS
    gaps_with_tools: Gap = Gap.CALLS
    roles: frozenset[str] = frozenset()
    """The unusual roles, such as "document", that the template has a place for."""
    lists_tools: bool = False
    thinks: bool = False
    reads_effort: bool = False


Message = dict[str, Any]

ASK_FOR_WORDS = "\n\nIf that is enough, tell me the answer in plain words."
ASK_FOR_JSON = "\n\nIf that is enough, give the final answer as JSON."
"""Without such a nudge, a model that was not trained on tools answers a result with the same call, for ever. One that
was trained obeys it even when it needs another tool, so it gets the nudge only once it has begun to repeat itself."""

RESULT_IN_WORDS = "{name} returned: {text}"

_THINKING = ("thinking", "reasoning", "reasoning_content")
"""The keys under which a message may hold thinking. Each caller and each template uses one of them."""

SHOWN = ("role", "content", "name", "tool_calls", "tool_call_id", *_THINKING)
"""The keys of a message that reach a prompt. Callers keep their own data in others."""


def thinking_of(message: Message) -> object:
    """What the message holds as thinking, under whichever key. It is empty if there is none."""
    return next(filter(None, map(message.get, _THINKING)), "")


@dataclass
class _PastCall:
    id: str | None
    name: str
    arguments: dict[str, Any]
    results: list[Message] = field(default_factory=list)


@dataclass
class _AssistantTurn:
    """A turn of the assistant, and what follows it until its next one."""

    said: list[Message] = field(default_factory=list)
    calls: list[_PastCall] = field(default_factory=list)
    after: list[Message] = field(default_factory=list)


def paired(messages: Sequence[Message], *, lone_results: bool) -> list[Message]:
    """Puts each turn's results straight after it, in the calls' order, with unanswered calls last. A result that
    answers no call of the turn before it becomes the user's text, unless that turn has no calls and the template takes
    `lone_results`. Calls get new ids, which any template takes. Raises `ArgumentError`."""
    turns: list[Message] = []
    numbers = count()
    earlier: dict[str | None, Message] = {}
    for each in _assistant_turns(messages):
        rest = _unmatched(each, earlier)
        calls, results = [], []
        for call in sorted(each.calls, key=lambda call: not call.results):
            own = call_id(next(numbers))
            calls.append({"id": own, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            link = {"tool_call_id": own, "name": call.name}
            earlier |= {call.id: link} if call.id else {}
            results += [joined(call.results) | link] if call.results else []
        if each.said:
            turns += [joined(each.said) | ({"tool_calls": calls} if calls else {}), *results]
        for turn in rest:
            if turn["role"] == "tool":
                turn = turn | earlier.get(_id(turn.get("tool_call_id")), {})
                turn = turn if lone_results and not calls else _as_user_text(turn)
            turns.append(turn)
    return turns


def joined(turns: Sequence[Message]) -> Message:
    """One turn with the texts of them all, and the other keys of the last."""
    if len(turns) == 1:
        return turns[0]
    turn = turns[-1] | {"content": "\n\n".join(each["content"] for each in turns if each["content"])}
    thinking = "\n\n".join(str(each["thinking"]) for each in turns if each.get("thinking"))
    return turn | dict.fromkeys(_THINKING if thinking else (), thinking)


def nudged(turns: Sequence[Message], nudge: str, *, only_repeats: bool) -> list[Message]:
    """Adds `nudge` to each result that the assistant speaks after. With `only_repeats`, it is added only if a call of
    that turn has had the same result before, since the user last spoke. A nudge stays where it is as the conversation
    grows, so the tokens after it stay cached."""
    made: list[Message] = []
    calls: dict[str | None, Message] = {}
    seen: set[str] = set()
    repeats = False
    for turn, after in pairwise([*turns, {"role": "assistant"}]):
        if turn["role"] == "tool":
            outcome = json.dumps([calls.get(_id(turn.get("tool_call_id"))), turn["content"]], sort_keys=True)
            repeats |= outcome in seen
            seen.add(outcome)
            if after["role"] == "assistant" and (repeats or not only_repeats):
                turn = turn | {"content": turn["content"] + nudge}
        else:
            calls, repeats = {call["id"]: call["function"] for call in turn.get("tool_calls", ())}, False
            seen = set() if turn["role"] == "user" else seen
        made.append(turn)
    return made


def with_text_in_calls(turns: Sequence[Message]) -> list[Message]:
    """What the assistant said just before a turn with calls joins that turn."""
    made: list[Message] = []
    for is_assistant, group in groupby(turns, lambda turn: turn["role"] == "assistant"):
        run = list(group)
        made += [joined(run)] if is_assistant and "tool_calls" in run[-1] else run
    return made


def with_text_apart(turns: Sequence[Message]) -> list[Message]:
    """What the assistant said beside its calls becomes a turn of its own, before them."""
    apart: list[Message] = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            apart += [{"role": turn["role"], "content": turn["content"]}] if turn["content"].strip() else []
            turn = turn | {"content": ""}
        apart.append(turn)
    return apart


def one_call_a_turn(turns: Sequence[Message]) -> list[Message]:
    """Gives each call its own turn, before its result. Unanswered calls come first, so a last result stays last."""
    split: list[Message] = []
    waiting: deque[Message] = deque()
    for index, turn in enumerate(turns):
        if "tool_calls" not in turn:
            split += [waiting.popleft(), turn] if waiting else [turn]
            continue
        following = turns[index + 1 : index + 1 + len(turn["tool_calls"])]
        answered = {each["tool_call_id"] for each in takewhile(lambda each: each["role"] == "tool", following)}
        for place, call in enumerate(sorted(turn["tool_calls"], key=lambda call: call["id"] in answered)):
            alone = ({"role": turn["role"], "content": ""} if place else turn) | {"tool_calls": [call]}
            (waiting if call["id"] in answered else split).append(alone)
    return split


def with_arguments_as_text(turns: Sequence[Message]) -> list[Message]:
    def written(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": list(map(written, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in turns
    ]


def with_tools_in_ids(turns: Sequence[Message]) -> list[Message]:
    """Gives calls and results the ids that Kimi's models expect, which are the only place for a tool's name."""
    calls = (call for turn in turns for call in turn.get("tool_calls", ()))
    ids = {call["id"]: f"functions.{call['function']['name']}:{index}" for index, call in enumerate(calls)}

    def renamed(turn: Message) -> Message:
        if "tool_calls" in turn:
            return turn | {"tool_calls": [call | {"id": ids[call["id"]]} for call in turn["tool_calls"]]}
        return turn | {"tool_call_id": ids[id_]} if (id_ := _id(turn.get("tool_call_id"))) in ids else turn

    return list(map(renamed, turns))


def with_results_framed(turns: Sequence[Message], frame: str) -> list[Message]:
    """Each run of results becomes one. `frame` goes around each, with `{name}` for its tool and `{text}` for itself."""
    framed: list[Message] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        texts = (frame.format(name=turn.get("name") or "The tool", text=turn["content"]) for turn in run)
        framed += [run[0] | {"content": "\n".join(texts)}] if is_result else run
    return framed


def with_calls_in_content(turn: Message, form: CallFormat) -> Message:
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    if not (calls := [call["function"] for call in turn.get("tool_calls", ())]):
        return rest
    written = form.write([(call["name"], call["arguments"]) for call in calls])
    return rest | {"content": "\n".join(filter(None, (turn["content"], written)))}


def spelt_out(turns: Sequence[Message], form: CallFormat) -> list[Message]:
    """Writes calls and results as plain text. Results come as one user's turn, so that roles alternate."""
    spelt: list[Message] = []
    last_role = None
    for given in turns:
        turn = _as_user_text(given) if given["role"] == "tool" else with_calls_in_content(given, form)
        if last_role == "tool" and turn["role"] == "user":
            spelt[-1]["content"].append(turn["content"])
        else:
            spelt.append(turn | {"content": [turn["content"]]})
        last_role = given["role"]
    return [turn | {"content": "\n".join(turn["content"])} for turn in spelt]


def instructions(declarations: Sequence[Message], form: CallFormat) -> str:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in declarations)
    example = form.write([("tool name", {"key": "value"})])
    shape = "be one line of JSON, in the form" if form.is_bare and not form.notation else "have the form"
    start = filled(form.trigger, "tool name")
    return (
        f"You have these tools:\n{listed}\n\n"
        f"If one of them helps, call it. Your answer must then start with {start} and {shape} {example}"
    )


def _as_user_text(result: Message) -> Message:
    return {"role": "user", "content": with_results_framed([result], RESULT_IN_WORDS)[0]["content"]}


def _assistant_turns(messages: Sequence[Message]) -> Iterator[_AssistantTurn]:
    """Some clients send one turn as several messages, so all that the assistant adds to its calls joins them."""
    current = _AssistantTurn()
    for index, message in enumerate(messages):
        throttle.spend(4)
        turn = {key: value for key, value in message.items() if key not in (*_THINKING, "tool_calls")}
        if thinking := thinking_of(message):
            turn |= dict.fromkeys(_THINKING, thinking)
        calls = _calls(index, message)
        if not calls and turn["role"] != "assistant":
            current.after.append(turn)
            continue
        if current.after or not current.calls:
            yield current
            current = _AssistantTurn()
        current.said.append(turn)
        current.calls += calls
    yield current


def _unmatched(assistant: _AssistantTurn, earlier: Mapping[str | None, Message]) -> list[Message]:
    """Gives each result to its call by id, or else by name, or else by position. Returns the other messages."""
    by_id: defaultdict[str | None, deque[_PastCall]] = defaultdict(deque)
    by_name: defaultdict[str | None, deque[_PastCall]] = defaultdict(deque)
    for call in assistant.calls:
        by_id[call.id].append(call)
        by_name[call.name].append(call)
    by_id.pop(None, None)
    left = dict(enumerate(assistant.after))
    unknown = []
    for place, turn in enumerate(assistant.after):
        if turn["role"] != "tool":
            continue
        if same := by_id.get(id_ := _id(turn.get("tool_call_id"))):
            # Some servers give every call the same id, and some tools send a second result.
            (same.popleft() if len(same) > 1 else same[0]).results.append(left.pop(place))
        elif id_ not in earlier:
            unknown.append(place)
    in_order = deque(assistant.calls)
    for is_by_name in (True, False):
        for place in filter(left.__contains__, unknown):
            name = _id(left[place].get("name"))
            waiting = by_name[name] if is_by_name else in_order
            while waiting and waiting[0].results:
                waiting.popleft()
            if waiting:
                waiting[0].results.append(left.pop(place))
    return list(left.values())


def _id(given: object) -> str | None:
    return str(given) or None if isinstance(given, str | int) else None


def _calls(index: int, message: Message) -> list[_PastCall]:
    given = message.get("tool_calls") or ()
    fault = f'the "tool_calls" of message {index} must be a list of calls, each with a name and an object of arguments'
    if not isinstance(given, list | tuple):
        raise ArgumentError(fault)
    calls = []
    for each in given:
        call = vars(each) if isinstance(each, ToolCall) else each
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ArgumentError(fault)
        arguments = _arguments(function.get("arguments"), f"arguments of a call in message {index}")
        calls.append(_PastCall(_id(call.get("id")), function["name"], arguments))
    return calls


def _arguments(given: object, what: str) -> dict[str, Any]:
    """Reads a call's arguments as an object, which templates need. Clients send back whatever a model wrote."""
    try:
        value = json.loads(bounds.normalised(given, what))
    except ConstraintError as error:
        if not isinstance(given, str):
            raise ArgumentError(str(error)) from None
        value = given.strip() and given
    if value in (None, "", []):  # PHP writes an empty object as [].
        return {}
    return value if isinstance(value, dict) else {"invalid_arguments": value}
