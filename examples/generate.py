"""Generates text from a Hugging Face model, in eager PyTorch and then with nvprims, and prints tokens a second.

    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --prompt "Once upon a time"

It needs transformers. Without a GPU the kernels run on the emulator, which is slow: ask for a few tokens.
"""

import argparse
import inspect
import time

import torch
import torch.nn.functional as F
import transformers

import nvprims

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# transformers has renamed this argument.
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


class Int8Linear(torch.nn.Module):
    """Weights in int8 with a scale for each output. This is plain PyTorch: the compiler fuses the conversion."""

    def __init__(self, weight, bias):
        super().__init__()
        scales = weight.float().abs().amax(1).clamp_min(1e-12) / 127
        self.register_buffer("weight", (weight.float() / scales[:, None]).round().to(torch.int8).contiguous())
        self.register_buffer("scales", scales.to(weight.dtype))
        self.bias = bias

    def forward(self, x):
        y = F.linear(x, self.weight.to(x.dtype)) * self.scales
        return y if self.bias is None else y + self.bias


@torch.no_grad()
def quantize(module):
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear):
            setattr(module, name, Int8Linear(child.weight, child.bias))
        elif isinstance(child, transformers.Conv1D):  # GPT-2's linear layer, which is stored transposed
            setattr(module, name, Int8Linear(child.weight.T, child.bias))
        else:
            quantize(child)


def next_token(model, tokens, cache):
    return model(tokens, **{CACHE: cache}).logits[:, -1:].argmax(-1)


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def decode(model, step, cache, prompt, count):
    """Greedy tokens, and the seconds for all but the first. The prompt is read in eager, and the rest by `step`."""
    cache.reset()
    tokens = [next_token(model, prompt, cache)]
    began = clock()
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1], cache))
    return torch.cat(tokens, 1)[0].tolist(), clock() - began


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--tokens", type=int, default=128 if DEVICE == "cuda" else 4, help="how many to generate")
    parser.add_argument("--weights", choices=["bfloat16", "int8"], default="bfloat16")
    options = parser.parse_args(arguments)
    if options.tokens < 2 or not options.prompt:
        parser.error("give a prompt, and ask for at least 2 tokens")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(DEVICE)
    if options.weights == "int8":
        quantize(model)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(DEVICE)
    cache = transformers.StaticCache(model.config, max_cache_len=prompt.shape[1] + options.tokens)

    executor = "nvprims" if DEVICE == "cuda" else "emulator"
    engines = {
        "eager": next_token,
        "nvprims": torch.compile(next_token, backend="nvprims", options={"executor": executor}),
    }
    generated = {}
    for name, engine in engines.items():
        with nvprims.record() as report:
            generated[name], seconds = decode(model, engine, cache, prompt, options.tokens)
        if DEVICE == "cuda":  # again, now that all is compiled
            generated[name], seconds = decode(model, engine, cache, prompt, options.tokens)
        print(f"{name}: {options.prompt}{tokenizer.decode(generated[name])}")
        kernels = len(report.kernels) // (options.tokens - 1)
        print(f"  {(options.tokens - 1) / seconds:.4g} tokens a second, {kernels} generated kernels a token\n")
    if DEVICE == "cpu":
        print("The emulator ran the kernels, and its time includes compiling them: it says nothing about a GPU.")
    same = next((i for i, (a, b) in enumerate(zip(*generated.values())) if a != b), None)
    print("The tokens are eager's." if same is None else f"The first {same} tokens are eager's.")
    return generated, report


if __name__ == "__main__":
    main()
