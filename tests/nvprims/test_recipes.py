"""The recipes of docs/recipes.md fuse and give eager's results. They get a process, as trainers set globals."""

import copy
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import nvprims
from executors import options

ROOT = Path(__file__).parents[2]
RECIPES = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "recipes.md").read_text(), re.M | re.S)
# What makes a recipe eager.
COMPILING = re.compile(r'^.*model\.compile\(.*\n|torch_compile_backend="\w+", |, compile_config=config', re.M)


@pytest.mark.gpu
def test_the_recipes_fuse_and_agree_with_eager():
    for library in ("transformers", "accelerate", "lightning"):
        if not importlib.util.find_spec(library):
            pytest.skip(f"{library} is not installed")
    command = [sys.executable, "-m", "tests.nvprims.test_recipes"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("recipe agrees") == len(RECIPES) == 5, done.stderr[-4000:]


def follow(recipe, model, folder):
    """The tokens and the weights that it ends with."""
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    ids = torch.arange(48).view(6, 8) % 31 + 1
    names = {
        "model": model,
        "output_dir": folder,
        "dataset": [{"input_ids": row, "labels": row} for row in ids],
        "settings": {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1},
        "limits": {"max_steps": 2, "devices": 1, "logger": False, "enable_checkpointing": False},
        "prompt": ids[:1].to(model.device),
        "count": 3,
    }
    names["settings"] |= {"save_strategy": "no", "report_to": "none"}
    with mock.patch.dict("os.environ"):
        exec(recipe, names)
    return names.get("tokens"), [parameter.detach().cpu() for parameter in model.parameters()]


def main():
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":  # the emulator stands in for the GPU that the recipes are written for
        options._EXECUTORS["nvprims"] = "emulator"
        transformers.CompileConfig._compile_all_devices = True
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=None, pad_token_id=0)
    model = transformers.LlamaForCausalLM(config).to(device)
    for recipe in RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            with nvprims.record() as unfused:
                expected = follow(COMPILING.sub("", recipe), copy.deepcopy(model), folder)
            with nvprims.record() as report:
                found = follow(recipe, copy.deepcopy(model), folder)
        assert report.forward.kernels and not unfused.kernels, recipe
        assert report.backward.kernels or "generate" in recipe, recipe
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 if device == "cuda" else 1e-5)
        print("recipe agrees")


if __name__ == "__main__":
    main()
