"""Every trial starts from the same state, and afterwards all is as it was."""

import argparse
import contextlib
import importlib
import itertools
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import amp_nb
from amp_nb.state.carried import CARRIED
from tests.support import mlp, regression, same_bits, torch_state, train, weights


def is_in_fp16():
    return torch.get_autocast_dtype("cpu") is torch.float16


class Training:
    def __init__(self, fail_with=None):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.LazyLinear(4))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.loader = DataLoader(TensorDataset(*regression()), 8, shuffle=True, generator=torch.Generator())
        self.losses, self.noise, self.fail_with = [], np.random.default_rng(0), fail_with

    def __call__(self, epochs=50):
        for _ in range(epochs):
            for x, y in self.loader:
                jitter = random.random() + np.random.rand() + self.noise.random()
                loss = F.mse_loss(self.model(x + jitter / 10), y)
                loss.backward()
                if self.fail_with and len(self.losses) == 3 and is_in_fp16():
                    raise self.fail_with
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.schedule.step()
                self.losses.append(loss.item())


@pytest.mark.parametrize("fail_with", [None, ValueError("no 16 bits"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_training_goes_on_as_if_nothing_had_run(fail_with, epochs_before):
    expected = Training()
    expected(epochs_before + 2)
    training, before = Training(fail_with), torch_state()
    training(epochs_before)
    try:
        result = amp_nb.compare(training, ["fp16", "fp16-master"], steps=6, quiet=True)
    except KeyboardInterrupt:
        assert isinstance(fail_with, KeyboardInterrupt)
    else:
        assert [run.label.split()[0] for run in result.runs] == ["fp32", "fp16", "fp16-master"]
        assert [run.error for run in result.runs] == [None, *[fail_with and "ValueError: no 16 bits"] * 2]
        assert fail_with or [run.steps for run in result.runs] == [6, 6, 6]
    training(2)
    assert training.losses == expected.losses
    assert same_bits(weights(training.model), weights(expected.model))
    assert torch_state() == before


def test_every_run_sees_the_same_weights_batches_and_randomness():
    expected = Training()
    result = amp_nb.compare(expected, ["fp32", "fp16"], steps=6, metric=lambda: len(expected.losses))
    expected(3)
    assert [loss for _, loss in result.runs[0].losses] == expected.losses
    assert [loss for _, loss in result.runs[1].losses] == pytest.approx(expected.losses, rel=0.03)
    assert [run.metric for run in result.runs] == [5, 5]
    assert amp_nb.last_report() is result
    assert result.to_dict().keys() >= {"runs", "best"}


def test_a_step_function_is_repeated_and_an_iterator_is_named():
    model, batches = mlp(), iter([regression()] * 100)
    result = amp_nb.compare(lambda: train(model, *next(batches), 1), "bf16", steps=5)
    assert [run.steps for run in result.runs] == [5, 5]
    assert "takes from batches" in result.findings[0].message


def test_class_slot_and_function_attributes_are_put_back():
    class Settings:
        rate = 1.0

    class Counter:
        __slots__ = ("count",)

    model, counter, arguments = mlp(), Counter(), argparse.Namespace(epoch=0)

    def step():
        Settings.rate, Settings.extra = Settings.rate / 2, 1
        counter.count, arguments.epoch, step.calls = counter.count + 1, 1, step.calls + 1
        train(model, *regression(), 1)

    counter.count = step.calls = 0
    amp_nb.compare(step, "bf16", steps=3)
    assert (Settings.rate, hasattr(Settings, "extra"), counter.count, arguments.epoch, step.calls) == (
        1,
        False,
        0,
        0,
        0,
    )


def test_the_users_modules_libraries_objects_and_the_environment_are_put_back(tmp_path, monkeypatch):
    pipeline = pytest.importorskip("sklearn.pipeline")
    (tmp_path / "own_settings.py").write_text("rate, history = 1.0, []")
    monkeypatch.syspath_prepend(tmp_path)
    settings, scaler = (
        importlib.import_module("own_settings"),
        importlib.import_module("sklearn.preprocessing"),
    )
    steps, made = pipeline.make_pipeline(scaler.StandardScaler()).fit([[0.0], [1.0]]), []

    class Noted:
        def __init__(self):
            made.append(self)

    def work():
        settings.rate, settings.extra = 0, Noted()
        settings.history.append(1)
        steps.fit([[8.0], [9.0]])
        os.environ["SET_BY_A_TRIAL"] = "1"

    assert amp_nb.compare(work, "fp32").runs[0].error is None
    assert (settings.rate, settings.history, hasattr(settings, "extra"), made) == (1, [], False, [])
    assert steps[0].mean_.tolist() == [0.5] and "SET_BY_A_TRIAL" not in os.environ


def test_a_models_config_stays_in_step_with_its_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model, ids = transformers.GPT2LMHeadModel(config), torch.ones(1, 3, dtype=torch.long)
    amp_nb.compare(lambda: model.resize_token_embeddings(12, mean_resizing=False), "fp32")
    assert (model.config.vocab_size, model(ids, labels=ids).logits.shape[-1]) == (8, 8)


def test_an_image_that_a_trial_loaded_still_works(tmp_path):
    images = pytest.importorskip("PIL.Image")
    images.new("L", (2, 2), 7).save(tmp_path / "a.png")
    image = images.open(tmp_path / "a.png")  # it reads and closes its file on first use
    assert [run.error for run in amp_nb.compare(lambda: image.getpixel((0, 0)), "bf16").runs] == [None, None]
    assert image.getpixel((1, 1)) == 7


def test_the_budget_ends_a_loop_that_would_not():
    model, (x, y) = mlp(), regression()
    result = amp_nb.compare(lambda: train(model, x, y, 10**9), "bf16", steps=10**9, budget="500ms")
    assert 0 < result.runs[0].steps < 10**9


CELL = """
with torch.no_grad():
    for _ in range(9): net(x)
own = nn.Sequential(net, nn.Linear(1, 1))
opt = torch.optim.SGD(own.parameters(), lr=0.1)
for step in range(1000):
    opt.zero_grad()
    loss = own(x).square().mean()
    loss.backward()
    opt.step()
    count += 1
    log.append(loss.item())
"""


@pytest.mark.parametrize("verb", ["compare fp32 bf16", "tune"])
def test_a_cell_that_builds_its_own_model_leaves_no_variable(kernel, verb):
    kernel.ok("net, x, count, log = nn.Linear(2, 1), torch.randn(4, 2), 0, []")
    state = "net.weight.tolist(), net.weight.grad, count, log, 'own' in globals(), torch.get_rng_state().sum().item()"
    before = kernel.get(state)
    reply = kernel.ok(f"%%amp {verb} --steps 4 --metric 'loss * 2'{CELL}")
    assert kernel.get(state) == before
    result = kernel.report()
    assert result["best"] in [run["label"] for run in result["runs"]]
    assert (result["runs"][0]["steps"], result["runs"][0]["metric"]) == (4, 2 * result["runs"][0]["loss"])
    assert result["verdict"][:30] in reply.text


def test_a_dataframe_is_put_back():
    pandas = pytest.importorskip("pandas")
    model, log = mlp(), pandas.DataFrame({"loss": [1.0]})

    def logged():
        log.loc[len(log), "loss"] = train(model, *regression(), 1)
        log["extra"] = 0

    amp_nb.compare(logged, ["fp32"], steps=3)
    assert log.to_dict("list") == {"loss": [1.0]}


def test_a_weight_made_under_a_master_copy_does_not_end_the_comparison():
    model = mlp()

    def normed():
        torch.nn.utils.parametrizations.weight_norm(model[0])
        train(model, *regression(), 5)

    assert [each.status for each in amp_nb.compare(normed, ["fp16-master"], steps=3).runs] == ["ok", "ok"]
    assert {each.dtype for each in model.parameters()} == {torch.float32}


def test_parameters_keep_their_order_after_pruning():
    from torch.nn.utils import prune

    model = mlp()
    names = list(model.state_dict())

    def pruned():
        prune.l1_unstructured(model[0], "weight", 0.5)
        train(model, *regression(), 3)

    amp_nb.compare(pruned, ["fp32"], steps=3)
    assert list(model.state_dict()) == names


def test_trials_leave_no_loss_scale_behind():
    model, before = mlp(), dict(CARRIED)
    result = amp_nb.compare(lambda: train(model, *regression(), 9), "fp16", steps=3)
    assert result.runs[1].loss_scale is not None
    assert CARRIED.items() <= before.items()


class StopsWhenFreed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def stop_in_a_destructor():
    StopsWhenFreed()


def stop_that_the_loop_catches():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("stop", [stop_in_a_destructor, stop_that_the_loop_catches])
@pytest.mark.parametrize("verb", [amp_nb.compare, amp_nb.tune])
def test_a_swallowed_stop_still_ends_it_and_keeps_the_rows(verb, stop, capsys):
    model, trials = mlp(), itertools.count()
    before = weights(model), signal.getsignal(signal.SIGINT), sys.unraisablehook, sys.stdout, open

    def work():
        if next(trials):
            stop()
        train(model, *regression(), 99)

    with pytest.raises(KeyboardInterrupt):
        verb(work, "bf16", steps=12)
    result = amp_nb.last_report()
    assert ([run.label for run in result.runs], result.best, result.kind) == (["fp32"], None, verb.__name__)
    assert "Stopped." in capsys.readouterr().out
    assert same_bits(weights(model), before[0])
    assert (signal.getsignal(signal.SIGINT), sys.unraisablehook, sys.stdout, open) == before[1:]
