"""Small chat templates in the manner of real ones, and the intake of a model that has one."""

import functools
import re
import warnings
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_tokenizer
from transformers import PreTrainedTokenizerFast

from maskloop.engine.model.tokenizer import Tokenizer
from maskloop.runtime.intake.request import Intake
from tests.support import tiny

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
LISTED = "{% if tools %}<turn>tools:{{ tools | tojson }}<end>{% endif %}"


def each_call(text, between=""):
    return "{% for c in m.tool_calls %}" + text + "{% if not loop.last %}" + quoted(between) + "{% endif %}{% endfor %}"


def each_argument(text, between=""):
    loop = "{% for k, v in c.function.arguments.items() %}"
    return loop + text + "{% if not loop.last %}" + quoted(between) + "{% endif %}{% endfor %}"


def quoted(text):
    """Jinja drops a line break that follows a statement, but not one in an expression."""
    return "{{ " + repr(text) + " }}"


def chat(calls="", *, reply="{{ m.content }}", listing=LISTED, asking=""):
    """A template whose assistant writes `calls` or a `reply`, and whose prompt ends with `asking`."""
    calls = "{% if m.tool_calls %}" + calls + "{% else %}" + reply + "{% endif %}" if calls else reply
    turn = "{% if m.role == 'assistant' %}" + calls + "{% else %}{{ m.content }}{% endif %}"
    ending = "{% if add_generation_prompt %}<turn>assistant:" + asking + "{% endif %}"
    return listing + "{% for m in messages %}<turn>{{ m.role }}:" + turn + "<end>{% endfor %}" + ending


class Model:
    """A tokenizer with its intake. No weights are needed to make a prompt."""

    def __init__(self, inner):
        self.inner, self.tokenizer = inner, Tokenizer(inner, len(inner.get_vocab()))
        self.intake = Intake(self.tokenizer, 100_000)

    @classmethod
    def with_template(cls, template, special=()):
        """Each tag in the template is a special token, as are those in `special`."""
        backend = tiny._byte_level()
        tags = re.findall(r"<[\w|/:]+>|\[/?[A-Z_]{2,}\]", template)
        backend.add_special_tokens([*tiny.SPECIALS, *sorted({*tags, *special})])
        inner = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=template)
        return cls(TokenizerWrapper(inner, eos_token_ids=[tiny.EOS, tiny.END]))

    def request(self, prompt, output=None, **options):
        return self.intake.prepare(prompt, output, options)

    def shown(self, prompt, output=None, **options):
        return self.text(self.request(prompt, output, **options).row.prompt)

    def text(self, tokens):
        return self.inner.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)


@functools.cache
def trained(name):
    """A model's own tokenizer, for which no other can stand in. If it doesn't download, a warning says so in the run's
    summary, and the test is skipped."""
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt"])
    except Exception as error:
        warnings.warn(f"the tests of {name}'s template are skipped, since it did not download: {error}", stacklevel=1)
        pytest.skip(f"{name} did not download")
    return Model(load_tokenizer(Path(folder)))
