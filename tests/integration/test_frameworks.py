"""Real training frameworks, left at fp32, train under amp_nb. Their own bf16 wins, unless it is emulated."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import amp_nb
from tests.support import DTYPES, codes, mlp, regression, same_bits, weights
from tests.support.checkpoints import like_a_t4, like_an_a100, products  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 8


def loader():
    return DataLoader(TensorDataset(*regression()), batch_size=4)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def with_ignite(model, own, folder):
    engine = pytest.importorskip("ignite.engine")
    engine.create_supervised_trainer(model, optimizer_of(model), F.mse_loss).run(loader(), max_epochs=2)


def with_lightning(model, own, folder):
    lightning = pytest.importorskip("lightning")

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return F.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer_of(self)

    precision = "bf16-mixed" if own else "32-true"
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True, precision=precision)
    trainer.fit(Regressor(), loader())


def with_fabric(model, own, folder):
    fabric = pytest.importorskip("lightning").Fabric(
        accelerator="cpu", precision="bf16-mixed" if own else "32-true"
    )
    model, optimizer = fabric.setup(model, optimizer_of(model))
    for x, y in [*fabric.setup_dataloaders(loader())] * 2:
        optimizer.zero_grad()
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()


def with_accelerate(model, own, folder):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16" if own else "no")
    model, optimizer, batches = accelerator.prepare(model, optimizer_of(model), loader())
    for _ in range(2):
        for x, y in batches:
            optimizer.zero_grad()
            accelerator.backward(F.mse_loss(model(x), y))
            optimizer.step()


def with_transformers(model, own, folder):
    transformers = pytest.importorskip("transformers")

    class Regressor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x, labels):
            return {"loss": F.mse_loss(self.model(x), labels)}

    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, num_train_epochs=2, learning_rate=0.1, optim="sgd", bf16=own,
        use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    rows = [{"x": x, "labels": y} for x, y in zip(*regression(), strict=True)]
    transformers.Trainer(Regressor(), arguments, train_dataset=rows).train()


def trained(framework, folder, own=False):
    model = mlp()
    framework(model, own, folder)
    return weights(model)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    "framework", [with_ignite, with_lightning, with_fabric, with_accelerate, with_transformers]
)
def test_it_trains_as_in_fp32(framework, precision, tmp_path):
    expected = trained(framework, tmp_path)
    with amp_nb.amp(precision) as run:
        got = trained(framework, tmp_path)
    report = run.report
    torch.testing.assert_close(got, expected, rtol=0, atol=0.01)
    assert not same_bits(got, expected)
    assert (report.precision, report.steps, report.skipped_steps) == (precision, STEPS, 0)
    assert {f"torch.{each.dtype}" for each in report.modules if each.type == "Linear"} == {
        str(DTYPES[precision])
    }


SETTINGS = {
    with_lightning: 'precision="bf16-mixed"',
    with_fabric: 'precision="bf16-mixed"',
    with_accelerate: 'mixed_precision="bf16"',
    with_transformers: "bf16=True in TrainingArguments",
}


def message(report, code):
    return "".join(each.message for each in report.findings if each.code == code)


@pytest.mark.usefixtures("like_an_a100")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("framework", SETTINGS)
def test_its_own_amp_is_not_applied_twice(framework, precision, tmp_path):
    expected = trained(framework, tmp_path, own=True)
    with amp_nb.amp(precision) as run:
        got = trained(framework, tmp_path, own=True)
    assert same_bits(got, expected)
    assert (run.report.precision, run.report.steps, run.report.loss_scale) == ("bf16", STEPS, None)
    assert (SETTINGS[framework] in message(run.report, "own-autocast")) == (precision != "bf16")


@pytest.mark.usefixtures("like_a_t4")
@pytest.mark.parametrize("framework", SETTINGS)
def test_its_bf16_gives_way_where_that_is_emulated(framework, tmp_path):
    expected = trained(framework, tmp_path)
    with amp_nb.amp("fp16") as run, products() as seen:
        got = trained(framework, tmp_path, own=True)
    torch.testing.assert_close(got, expected, rtol=0, atol=0.01)
    assert torch.float16 in seen and torch.bfloat16 not in seen
    assert (run.report.precision, run.report.steps) == ("fp16", STEPS) and run.report.loss_scale > 1
    assert SETTINGS[framework] in message(run.report, "bf16-became-fp16")
    assert "own-autocast" not in codes(run.report)


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16")


@pytest.mark.usefixtures("like_a_t4")
def test_a_model_that_was_prepared_earlier_gives_way_only_in_the_cell(accelerator):
    model, (x, _) = accelerator.prepare(mlp()), regression()
    with amp_nb.amp("fp16"), products() as inside:
        model(x)
    with products() as after:
        model(x)
    assert (inside - {torch.float32}, after) == ({torch.float16}, {torch.bfloat16})
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.usefixtures("like_a_t4")
def test_a_block_that_the_user_wrote_still_wins(accelerator):
    class Decorated(torch.nn.Linear):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x)

    plain, decorated, (x, _) = accelerator.prepare(mlp()), accelerator.prepare(Decorated(4, 1)), regression()
    with amp_nb.amp("fp16") as run, products() as seen:
        decorated(x)
        with torch.autocast("cpu", torch.bfloat16):
            plain(x)
    assert seen - {torch.float32} == {torch.bfloat16}
    assert run.report.precision == "bf16"
    assert "only emulates bf16" in message(run.report, "own-autocast")


@pytest.mark.usefixtures("like_a_t4")
def test_a_block_that_fabric_made_gives_way():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision="bf16-mixed")
    with amp_nb.amp("fp16", outputs="raw"), fabric.autocast():
        assert mlp()(regression()[0]).dtype == torch.float16


@pytest.mark.parametrize("precision", DTYPES)
def test_an_ignite_evaluator(precision):
    engine, metrics = pytest.importorskip("ignite.engine"), pytest.importorskip("ignite.metrics")
    evaluator = engine.create_supervised_evaluator(mlp(), {"error": metrics.MeanSquaredError()})
    expected = evaluator.run(loader()).metrics["error"]
    with amp_nb.amp(precision) as run:
        assert evaluator.run(loader()).metrics["error"] == pytest.approx(expected, rel=0.01)
    assert (run.report.precision, run.report.steps, run.report.step_kind) == (precision, 4, "evaluation")


def test_compare_puts_an_engine_back():
    engine, model = pytest.importorskip("ignite.engine"), mlp()
    trainer, before = engine.create_supervised_trainer(model, optimizer_of(model), F.mse_loss), weights(model)
    result = amp_nb.compare(lambda: trainer.run(loader(), max_epochs=9), "bf16", steps=6)
    assert [run.steps for run in result.runs] == [6, 6]
    assert (trainer.state.iteration, same_bits(weights(model), before)) == (0, True)
