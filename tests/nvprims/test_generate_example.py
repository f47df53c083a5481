"""examples/generate.py gets eager's greedy tokens from a pretrained model, through kernels."""

import runpy
from pathlib import Path

import pytest

MODEL = "distilbert/distilgpt2"


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_the_tokens_are_eagers(weights, capsys):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))["main"]
    generated, report = main([MODEL, "--weights", weights, "--tokens", "3", "--prompt", "The President of the"])
    assert generated["nvprims"] == generated["eager"] and len(generated["eager"]) == 3
    assert report.kernels and all(fallback.library for fallback in report.fallbacks)
    printed = capsys.readouterr().out
    assert "nvprims: The President of the United States" in printed and printed.count("tokens a second") == 2
