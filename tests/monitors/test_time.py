"""Where a step's time goes, by a clock that only the planted delays move."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import amp_nb
from amp_nb import views
from amp_nb.backends.base import Backend
from amp_nb.session.history import STATE
from amp_nb.spec.report import Report
from amp_nb.views.summary_card import dashboard
from amp_nb.views.time import time as time_view
from tests.support import mlp, regression, train
from tests.support.timing import FakeClock, train_step

X = torch.ones(4, 4)


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


@pytest.fixture
def frames(monkeypatch):
    shown = []
    monkeypatch.setattr(STATE, "show", shown.append)
    return shown


def parts(data=0, forward=0, backward=0, optimizer=0, other=0):
    planted = {"data": data, "forward": forward, "backward": backward, "optimizer": optimizer, "other": other}
    return pytest.approx(planted, rel=0.02, abs=0.02)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_planted_delays_land_in_their_parts(clock, precision):
    model = clock.model(forward=10, backward=20)
    optimizer = clock.optimizer(model, 4)
    with amp_nb.amp(precision) as run:
        for x in clock.loader(12, ms=64):
            train_step(model, optimizer, x)
            clock.spend(2)
    assert run.report.time_ms == parts(64, 10, 20, 4, 2)
    assert run.report.samples_per_second == pytest.approx(40, rel=0.01)
    summary = views.summary(run.report).text
    assert "data 64% · forward 10% · backward 20% · optimizer 4% · other 2%" in time_view(run.report).text
    assert "64% is waiting for data, so " in summary
    assert "can give at most 1.6x. Add --workers 4." in summary
    stored = Report.from_dict(json.loads(json.dumps(run.report.to_dict())))
    assert time_view(stored).text == time_view(run.report).text


def test_a_loop_that_spends_its_time_in_the_model_gets_no_advice(clock):
    model = clock.model(forward=10, backward=20)
    optimizer = clock.optimizer(model)
    with amp_nb.amp("fp32") as run:
        for x in clock.loader(8, ms=4):
            train_step(model, optimizer, x)
    assert "Time:" not in views.summary(run.report).text


def test_waits_that_come_in_bursts_count_and_a_single_stall_does_not(clock):
    model = clock.model(forward=10)
    optimizer, slow, quick = clock.optimizer(model), iter(clock.loader(99, ms=80)), iter(clock.loader(99))
    with amp_nb.amp("fp32") as run:
        for step in range(43):
            train_step(model, optimizer, next(quick if step % 4 else slow))
            clock.spend(5000 if step == 20 else 0)
    assert run.report.time_ms == pytest.approx(
        {**dict.fromkeys(run.report.time_ms, 0), "data": 20, "forward": 10}, abs=1
    )


def test_a_long_run_is_split_in_bursts_that_follow_it(clock):
    model = clock.model(forward=1)
    optimizer = clock.optimizer(model)
    with amp_nb.amp("fp32", quiet=True) as run:
        for _ in range(520):
            train_step(model, optimizer, X)
    assert run.report.time_ms == parts(forward=1)
    assert 48 < run.report.details["time"]["steps"] < 100


def test_accumulation_counts_every_pass_and_a_second_optimizer_counts_no_sample_twice(clock):
    first, second = clock.model(forward=5), clock.model(forward=5)
    optimizers = clock.optimizer(first), clock.optimizer(second)
    with amp_nb.amp("fp32") as accumulated:
        for _ in range(6):
            for _ in range(4):
                first(X).sum().backward()
            optimizers[0].step()
    with amp_nb.amp("fp32") as paired:
        for _ in range(6):
            train_step(first, optimizers[0], X)
            train_step(second, optimizers[1], X)
    assert accumulated.report.samples_per_second == pytest.approx(16 / 0.020, rel=0.01)
    assert paired.report.samples_per_second == pytest.approx(4 / 0.010, rel=0.01)


def test_token_ids_give_tokens_a_second(clock):
    model = nn.Embedding(9, 2)
    optimizer = clock.optimizer(model, 10)
    with amp_nb.amp("fp32") as run:
        for _ in range(6):
            train_step(model, optimizer, torch.ones(2, 50, dtype=torch.long))
    assert "tokens/s 10,000" in views.summary(run.report).text
    assert run.report.samples_per_second == pytest.approx(200, rel=0.01)


def test_a_sequence_first_model_has_no_batch_size_without_a_loader():
    model = nn.GRU(4, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with amp_nb.amp("fp32") as run:
        for _ in range(5):
            model(torch.ones(7, 3, 4))[0].sum().backward()
            optimizer.step()
    assert run.report.time_ms["forward"] > 0
    assert run.report.samples_per_second is None


def over_a_loader(clock, model):
    model.eval()
    with torch.no_grad():
        for x in clock.loader(3, ms=50):
            model(x)
    model.train()


def in_one_call(clock, model):
    model.eval()
    with torch.no_grad():
        model(X)
    clock.spend(300)
    model.train()


def without_no_grad(clock, model):
    model.eval()
    for x in clock.loader(3, ms=50):
        model(x)
    model.train()


@torch.inference_mode()
def without_eval(clock, model):
    for _ in range(5):
        model(X)
        clock.spend(50)


@pytest.mark.parametrize("validate", [over_a_loader, in_one_call, without_no_grad, without_eval])
@pytest.mark.parametrize("steps_per_epoch", [1, 3])
def test_validation_stays_out_of_the_training_step(clock, validate, steps_per_epoch):
    model = clock.model(forward=10, backward=20)
    optimizer = clock.optimizer(model)
    with amp_nb.amp("fp32") as run:
        for _ in range(7):
            for x in clock.loader(steps_per_epoch, ms=8):
                train_step(model, optimizer, x)
            validate(clock, model)
    assert run.report.time_ms == parts(8, 10, 20)
    assert [ms for _, ms in run.report.step_times] == pytest.approx([38] * run.report.timed_steps, rel=0.01)
    assert run.report.samples_per_second == pytest.approx(4 / 0.038, rel=0.01)


@pytest.mark.parametrize(("loading_ms", "is_advised"), [(90, True), (10, False)])
def test_validation_that_waits_for_data_is_shown(clock, loading_ms, is_advised):
    model = clock.model(forward=10, backward=100)
    optimizer = clock.optimizer(model)
    with amp_nb.amp("fp32") as run:
        for _ in range(3):
            for x in clock.loader(8):
                train_step(model.train(), optimizer, x)
            with torch.no_grad():
                for x in clock.loader(21, ms=loading_ms):
                    model.eval()(x)
    assert run.report.details["seconds_loading"] == pytest.approx(3 * 21 * loading_ms / 1000, rel=0.01)
    assert (
        "of the cell is waiting for data. Add --workers 4." in views.summary(run.report).text
    ) is is_advised


def test_a_slow_first_training_step_is_not_shown_as_evaluation(clock, frames):
    model = clock.model(forward=1000)
    with amp_nb.amp("fp32"):
        train_step(model, clock.optimizer(model), X)
    assert len(frames) > 1 and "evaluation" not in [frame.step_kind for frame in frames]


@pytest.mark.parametrize("labels_itself", [False, True])
def test_a_teacher_is_part_of_the_training_step(clock, labels_itself):
    student = clock.model(forward=10)
    teacher, optimizer = student if labels_itself else clock.model(forward=10), clock.optimizer(student)
    with amp_nb.amp("fp32") as run:
        for x in clock.loader(8, ms=5):
            with torch.no_grad():
                teacher.eval()(x)
            train_step(student.train(), optimizer, x)
    assert run.report.time_ms == parts(data=5, forward=20)
    assert run.report.step_ms == pytest.approx(25, rel=0.01)


def test_a_loop_that_forgets_to_leave_eval_mode_is_still_training(clock, frames):
    model = clock.model(forward=300)
    optimizer = clock.optimizer(model)
    with amp_nb.amp("fp32") as run:
        for step in range(10):
            train_step(model.train(step < 3), optimizer, X)
    assert run.report.time_ms == parts(forward=300)
    assert frames[-1].details["phase"]["name"] == "training"


def test_the_live_view_follows_the_phase_and_the_loader(clock, frames):
    model = clock.model(forward=500)
    optimizer = clock.optimizer(model)

    with amp_nb.amp("fp32") as run:
        for x in clock.loader(10):
            train_step(model, optimizer, x)
        model.eval()
        with torch.no_grad():
            for x in clock.loader(6, size=16):
                model(x)
    texts = [views.summary(frame).text for frame in frames]

    def shown(*phrases):
        return any(all(phrase in text for phrase in phrases) for text in texts)

    assert shown("training, batch 6 of 10", "samples/s 8.00", "left in this loader 2.0 s")
    assert shown("evaluation, batch 3 of 6", "left in this loader 1.5 s")
    assert not {"phase", "loader"} & run.report.details.keys()


def test_the_loss_shown_is_a_recent_mean_and_the_reports_is_the_last():
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    with amp_nb.amp("fp32") as run:
        for step in range(200):
            (weight + (50 if step < 100 else 1 + 2 * (step % 2))).backward()
            optimizer.step()
    assert run.report.loss == 3
    assert "recent loss 2.000" in views.summary(run.report).text


def test_folds_are_separate_curves():
    with amp_nb.amp("fp32") as run:
        for _ in range(3):
            last = train(mlp(), *regression(), steps=4)
    curves = run.report.details["loss_curves"]
    assert [curve["label"] for curve in curves] == ["loss 1", "loss 2", "loss 3"]
    assert [[step for step, _ in curve["points"]] for curve in curves] == [
        [1, 2, 3, 4],
        [5, 6, 7, 8],
        [9, 10, 11, 12],
    ]
    assert curves[2]["points"][-1][1] == last == run.report.loss
    assert "loss 3" in dashboard(run.report).html


def test_a_new_optimizer_in_every_step_is_one_curve():
    model = mlp()
    with amp_nb.amp("fp32") as run:
        for _ in range(5):
            train(model, *regression(), steps=1)
    assert "loss_curves" not in run.report.details


def test_several_losses_take_the_names_of_their_models():
    models = critic, artist = mlp(), mlp()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0) for each in models]
    with amp_nb.amp("fp16") as run:
        for _ in range(5):
            loss_d = critic(X).mean() * 0 + 2
            loss_d.backward()
            optimizers[0].step()
            loss_g = artist(X).mean() * 0 + 7
            loss_g.backward()
            optimizers[1].step()
    assert views.line(run.report).count("critic loss 2.000 | artist loss 7.000") == 1


def test_the_lines_that_read_values_are_listed_and_amp_nbs_own_reads_are_not():
    model, total, seen = mlp(), 0, []
    optimizer = torch.optim.AdamW(model.parameters())
    with amp_nb.amp("fp16") as run:
        before_the_loop = X.sum().item()
        for x in DataLoader(torch.ones(20, 4), batch_size=4):
            output = model(x)
            loss = output[output > -before_the_loop].mean()
            loss.backward()
            optimizer.step()
            total += loss.item()
            if len(seen := [*seen, x]) == 1:  # as a line that logs every hundredth step, it runs in the first
                total += float(loss.detach())
    waits = run.report.details["sampled_step"]["waits"]
    assert {(wait["source"], wait["times"]) for wait in waits} == {
        ("total += loss.item()", 1),
        ("loss = output[output > -before_the_loop].mean()", 1),
    }
    assert "total += loss.item()" in time_view(run.report).text


@pytest.mark.gpu
def test_a_blocking_copy_to_the_device_is_listed():
    model = mlp().cuda()
    with amp_nb.amp("fp16", device="cuda") as run:
        for _ in range(3):
            X.to("cuda", non_blocking=True)
            model(X.to("cuda")).sum().backward()
    (wait,) = run.report.details["sampled_step"]["waits"]
    assert wait["source"].startswith("model(X.to") and "non_blocking" in wait["reason"]


class QueuedDevice(Backend):
    """A device that runs behind the host, and whose events may be read only once it has passed them."""

    asynchronous = True

    def __init__(self, runtime, clock):
        super().__init__(runtime)
        self.clock, self.busy_until, self.waits = clock, 0.0, 0

    def launch(self, ms):
        self.busy_until = max(self.busy_until, self.clock.now) + ms / 1000

    def mark(self):
        return max(self.busy_until, self.clock.now)

    def reached(self, mark):
        return mark <= self.clock.now

    def seconds_between(self, earlier, later):
        assert self.reached(earlier)
        assert self.reached(later)
        return later - earlier

    def synchronize(self):
        self.waits += 1
        self.clock.now = self.mark()

    def read(self, scalars):
        values = [each.item() for each in scalars]
        return lambda wait: values


@pytest.mark.parametrize(
    ("kernel_ms", "verdict"), [(30, "is not bound by launching"), (0.1, "is bound by launching")]
)
def test_a_device_that_runs_behind_is_timed_by_its_own_clock_and_never_waited_for(
    clock, monkeypatch, kernel_ms, verdict
):
    device = QueuedDevice(amp_nb.detect("cpu"), clock)
    monkeypatch.setattr("amp_nb.session.session.backend_for", lambda runtime: device)
    monkeypatch.setattr("amp_nb.monitors.clock.CudaBackend", QueuedDevice)
    model = clock.model()
    model.in_forward = lambda: (clock.spend(5), device.launch(kernel_ms))
    optimizer = clock.optimizer(model)
    with amp_nb.amp("fp32") as run:
        for x in clock.loader(60, ms=10):
            train_step(model, optimizer, x)
        assert device.waits == 0
    # Loading costs nothing while the device still has work.
    expected = parts(forward=30) if kernel_ms == 30 else parts(data=9.9, forward=5.1)
    assert run.report.time_ms == expected
    assert verdict in time_view(run.report).text


def test_a_run_with_no_timed_step_says_so():
    assert "No step was timed" in time_view(Report("fp32", "cpu")).text
