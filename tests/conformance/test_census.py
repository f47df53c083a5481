"""aten_census.tsv has the ATen overloads that 13 types of model call on the CPU, and how many of them call each."""

import csv
from pathlib import Path

import torch

from refs.core.registry import lookup
from refs.core.torch_hooks import is_composite


def test_every_overload_that_models_call_has_a_ref_or_depends_on_data():
    with Path(__file__).with_name("aten_census.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    missing = []
    for row in rows:
        _, name, overload = row["op"].split(".")
        op = getattr(getattr(torch.ops.aten, name), overload)
        # Library calls have refs too.
        if not (lookup(op) or is_composite(op) or row["class"] == "data-dependent"):
            missing.append(row["op"])
    assert len(rows) > 200 and not missing
