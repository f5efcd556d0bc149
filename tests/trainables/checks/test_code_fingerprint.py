"""The code fingerprint changes with every edit that can change a result, and with few others."""

import importlib
import sys

import pytest
import torch

from trainables.cell import Cell
from trainables.checks.code_fingerprint import fingerprint_code
from trainables.checks.fingerprint import Probe, list_differences
from trainables.keys import Keys

FILES = {
    "edited": '''
import dataclasses, functools, pathlib
import torch
import edited_sibling
from trainables.optimizers.adam import Adam
from trainables.tasks.normal_means import NormalMeans

DIRECTORY = pathlib.Path(__file__).parent
OPTIONS = {"late": 5000, "names": {"read_in", "read_out"}}
STAGES = torch.tensor([100.0, 200.0])
ACTIVATION = torch.nn.GELU(approximate="tanh")
CLIP = functools.partial(torch.clamp, max=40)
UNUSED = 7
CACHE, CALLS, COUNT = {}, [], 0

@dataclasses.dataclass
class Limits:
    high: int = 30

LIMITS = Limits()

def make_shift(offset):
    return lambda x: x + offset

shift = make_shift(0.25)

@functools.cache
def get_factor(n, base=1.5):
    return base if n > 1000 else 1

class Task(NormalMeans):
    """A docstring."""
    between = ("memorization", "shrinkage")
    _gain = 2

    def draw_functions(self, keys):
        from edited_lazy import FLOOR
        global COUNT
        COUNT += 1
        CALLS.append(DIRECTORY)
        CACHE[self.n] = OPTIONS["late"] + STAGES[0] + LIMITS.high + FLOOR  # A comment.
        drawn = super().draw_functions(keys) * get_factor(self.n)
        return shift(CLIP(ACTIVATION(edited_sibling.rescale(drawn))))

    def normaliser(self, shift, value): return 1.0

class Rule(Adam):
    beta1: float = 0.8

    def update_weights(self, update):
        super().update_weights(update)
        update.split(update.weights)["read_out.weight"].mul_(edited_sibling.DECAY)
''',
    "edited_sibling": "DECAY = 0.99\ndef rescale(x): return x * 3\ndef unrelated(): return 11",
    "edited_lazy": "FLOOR = -9",
}


@pytest.fixture
def import_edited(tmp_path, monkeypatch):
    """Import the plug-in from a new directory, with one replacement."""

    def unload_modules():
        for name in FILES:
            sys.modules.pop(name, None)

    def import_module(old="", new=""):
        assert any(old in text for text in FILES.values())
        (directory := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        for name, text in FILES.items():
            (directory / f"{name}.py").write_text(text.replace(old, new))
        unload_modules()
        monkeypatch.syspath_prepend(directory)
        return importlib.import_module("edited")

    yield import_module
    unload_modules()


def fingerprint_module(module):
    return fingerprint_code([module.Task, module.Rule])


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("5000", "6000", "edited.OPTIONS"),
        ('"read_in", ', "", "edited.OPTIONS"),
        ("200.0", "201.0", "edited.STAGES (values)"),
        ('"tanh"', '"none"', "edited.ACTIVATION"),
        ("max=40", "max=41", "edited.CLIP"),
        ("torch.clamp", "torch.clip", "edited.CLIP"),
        ("Limits()", "Limits(31)", "edited.LIMITS"),
        ("0.25", "0.5", "edited.shift"),
        ("n > 1000", "n >= 1000", "edited.get_factor"),
        ("1.5", "1.6", "edited.get_factor"),
        ("_gain = 2", "_gain = 3", "edited.Task._gain"),
        ("def normaliser(self, shift, value): return 1.0", "", "edited.Task"),
        ("float = 0.8", "float = 0.7", "edited.Rule.beta1"),
        ("read_out.weight", "read_in.weight", "edited.Rule.update_weights"),
        ("x * 3", "x * 4", "edited_sibling.rescale"),
        ("-9", "-8", "edited_lazy.FLOOR"),
    ],
)
def test_edit_changes_entry_of_its_definition(import_edited, old, new, name):
    before = fingerprint_module(import_edited())
    assert list_differences(before, fingerprint_module(import_edited(old, new))) == [name]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# A comment.", "\n\n        # Another comment."),
        ("A docstring", "Another docstring"),
        ("value): return 1.0", 'value: float) -> float:\n        "Text."\n        return (\n1.)'),
        ("drawn", "means"),
        ("UNUSED = 7", "UNUSED = 8"),
        ("return 11", "return 12"),
        ('"shrinkage"', '"zero"'),
        ("_gain = 2", "_gain = 2\n    def is_correct(self, p, t): return p == t"),
    ],
)
def test_edit_without_effect_changes_nothing(import_edited, old, new):
    before = fingerprint_module(import_edited())
    assert list_differences(before, fingerprint_module(import_edited(old, new))) == []


def test_caches_and_counters_change_nothing(import_edited):
    before = fingerprint_module(module := import_edited())
    module.Task().draw_functions(Keys.from_seeds([0]))
    assert (module.COUNT, len(module.CALLS), len(module.CACHE)) == (1, 1, 1)
    assert fingerprint_module(module) == before
    module.STAGES *= 1 + torch.finfo().eps
    assert list_differences(before, fingerprint_module(module)) == []


def test_optimizer_is_probed_on_parameters_of_cell(import_edited):
    fingerprints = []
    for decay in ("0.99", "0.98"):
        import_edited("0.99", decay)
        cell = Cell.from_config({"task": "normal_means", "optimizer": "edited:Rule"})
        probe = Probe(cell.optimizer, cell, uses_model_shapes=True)
        fingerprints.append(probe.compute_fingerprint())
    assert list_differences(*fingerprints) == ["weight changes"]
