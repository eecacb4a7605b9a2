from hypothesis import given
from hypothesis import strategies as st

from maskloop.engine.output import AnswerText

words = st.text("ab é🌲", min_size=1, max_size=3)


@given(st.text("ab é🌲", max_size=20), st.lists(words, max_size=3), st.integers(1, 5))
def test_released_text_is_all_that_precedes_the_first_stop_string(text, stops, size):
    data, answer, released = text.encode(), AnswerText(stops), ""
    for end in range(size, len(data) + size, size):
        cuts = answer.push(data[end - size : end])
        seen = data[:end].decode(errors="ignore")
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert bool(cuts) == bool(found)
        if cuts:
            answer.cut(cuts[0])
            text = text[: min(found)]
            break
        released += answer.release(final=False)
    assert released + answer.release(final=True) == text


def test_text_that_no_stop_string_can_claim_is_released_at_once():
    answer = AnswerText(["END"])
    answer.push(b"xEyEN")
    assert answer.release(final=False) == "xEy"


def test_tokens_that_are_held_back_can_be_rolled_back_even_into_a_character():
    answer = AnswerText([])
    for piece in (b"a\xc3", b"\xa9"):
        answer.push(piece)
    assert answer.release(final=False, tokens=1) == "a"
    answer.rollback(1)
    answer.push(b"\xa8")
    assert answer.release(final=False) == "è"
