"""The choice of a backend, from the caller to the loader and the log."""

import logging

import pytest

import maskloop
from maskloop.engine.model import loading


@pytest.mark.parametrize("backend", ["cuda", "MLX", "", 0, ["cpu"]])
def test_a_wrong_backend_is_refused_before_the_model_is_looked_for(backend, tmp_path):
    with pytest.raises(ValueError, match='backend must be "mlx" or "cpu"'):
        maskloop.load(tmp_path, backend=backend)


def test_the_flag_reaches_the_loader_and_the_choice_is_logged(run, monkeypatch, caplog):
    calls = []

    def load(*given, real=loading.load, **named):
        calls.append((named["backend"], real(*given, **named)))
        return calls[-1][1]

    monkeypatch.setattr(loading, "load", load)
    with caplog.at_level(logging.INFO, "maskloop"):
        assert run("--backend", "mlx", "--regex", "ok", "go")[:2] == (0, "ok\n")
    ((asked, loaded),) = calls
    assert asked == "mlx"
    assert f'event="backend chosen" backend={loaded.backend} seats={loaded.seats}' in caplog.messages
