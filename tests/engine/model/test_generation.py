import json

import pytest

from maskloop.engine.model.generation import recommended_sampling


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({"eos_token_id": 2, "max_new_tokens": 20}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20.0, "top_p": None}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"temperature": "warm", "top_k": -1, "top_p": 7, "repetition_penalty": 0, "min_p": 0.1}, {"min_p": 0.1}),
    ],
)
def test_only_sampling_that_a_request_could_give_is_recommended(tmp_path, settings, sampling):
    assert recommended_sampling(tmp_path) == {}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert repr(recommended_sampling(tmp_path)) == repr(sampling)
