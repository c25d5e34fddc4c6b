"""One launch, as the kernel sees it. The kernel's variables change only once every rank has ended or stopped."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from amp_nb import views
from amp_nb.backends import backend_for
from amp_nb.compat.interrupts import CleanUpStack
from amp_nb.distributed import changes
from amp_nb.distributed.processes import Ranks
from amp_nb.distributed.randomness import continue_from_worker
from amp_nb.distributed.send import check, gpu_of, send, timeout_of
from amp_nb.distributed.shared_folder import Outcome, SharedFolder
from amp_nb.distributed.stopping import TrainingLost
from amp_nb.distributed.watch import Watch
from amp_nb.precision.cures import SavedCures
from amp_nb.session.history import STATE
from amp_nb.session.runner import Resumption
from amp_nb.spec.findings import Findings
from amp_nb.spec.loss_scale import from_state
from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Report
from amp_nb.state.cells import Cell

EXIT_SECONDS = 15


def launch(plan: Plan, cell: Cell, namespace: dict[str, Any]) -> Any:
    check(plan)
    timeout, gpu = timeout_of(plan), gpu_of(plan)
    with CleanUpStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory(prefix="amp_nb-", ignore_cleanup_errors=True))
        folder, ranks = SharedFolder(Path(path), plan.request.nproc), Ranks(Path(path))
        objects = send(plan, cell, namespace, folder)
        watch = Watch(folder, ranks, _first_frame(plan, cell), plan.request, timeout)
        stack.enter_context(watch.stops.collected())
        try:
            _run_ranks(plan, ranks, watch)
            edits, (value, random_state) = changes.load_edits(folder.results, namespace, objects, gpu or 0)
        except BaseException as error:
            _conclude(plan, watch, watch.failed(error))
            if isinstance(error, TrainingLost):
                raise KeyboardInterrupt("the training of this cell is lost") from None
            raise
        changes.apply(edits, namespace)
        continue_from_worker(random_state, backend_for(plan.runtime), gpu)
        _keep_for_state_dict(watch.outcomes[0])
        report = _final_report(watch)
        _conclude(plan, watch, report)
    if report.status == "interrupted" or watch.stops.is_unanswered:
        raise KeyboardInterrupt
    return value


def _run_ranks(plan: Plan, ranks: Ranks, watch: Watch) -> None:
    try:
        watch.show(watch.frame)
        ranks.start(plan)
        watch.until_done()
        ranks.wait(EXIT_SECONDS)
        watch.read_messages()
    finally:
        ranks.end()


def _keep_for_state_dict(outcome: Outcome) -> None:
    if outcome.scale:
        Resumption.last, Resumption.loaded = from_state(outcome.scale), None
    if outcome.cures is not None:
        SavedCures.last = outcome.cures
    SavedCures.loaded = outcome.loaded_cures


def _first_frame(plan: Plan, cell: Cell) -> Report:
    return Report(
        plan.precision,
        plan.device,
        label=plan.request.arguments(),
        requested=plan.request.precision,
        reason=plan.reason,
        device_name=plan.runtime.device_name,
        host=plan.runtime.host,
        status="running",
        cell=cell.digest,
        details={"facts": {"processes": f"starting {plan.request.nproc}"}},
    )


def _final_report(watch: Watch) -> Report:
    outcomes = [outcome for _, outcome in sorted(watch.outcomes.items())]
    reports = [outcome.report for outcome in outcomes]
    findings = Findings(reports[0].findings)
    for rank, report in enumerate(reports):
        for finding in report.warnings:
            if all(each.code != finding.code for each in findings):
                findings.warn(finding.code, f"On rank {rank}: {finding.message}")
    first = outcomes[0].fingerprint
    if any(not _same(first, outcome.fingerprint) for outcome in outcomes):
        findings.warn(
            "ranks-diverged",
            "The ranks ended with different weights, and the kernel has rank 0's. A learning rate or an "
            "update probably depends on the training loss, which differs by rank. Base it on an evaluation.",
        )
    if left := outcomes[0].left:
        findings.note(
            "not-sent-back",
            f"These could not be sent back from rank 0: {', '.join(left[:8])}. Make them again if you need them.",
        )
    if reports[0].status == "interrupted":
        findings.note(
            "training-kept",
            f"The training up to step {reports[0].steps:,} is kept: the notebook's models, optimizers and "
            "variables are as the ranks left them at Stop.",
        )
    ranks = [
        {"rank": rank, "step_ms": each.step_ms, "steps": each.steps} for rank, each in enumerate(reports)
    ]
    details = {**reports[0].details, "ranks": ranks, "startup_seconds": watch.startup_seconds}
    return watch.with_start_up(replace(reports[0], findings=tuple(findings), details=details))


def _same(one: list[float], other: list[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return all(math.isclose(a, b, rel_tol=1e-9) or not math.isfinite(a + b) for a, b in pairs)


def _conclude(plan: Plan, watch: Watch, report: Report) -> None:
    if report.status != "ok" and not report.steps and not watch.outcomes:
        report = replace(report, details={})
    STATE.record(report)
    if not plan.request.quiet:
        watch.output.show(views.summary(report))
        return
    for finding in report.warnings:
        watch.output.warn(finding.message)
