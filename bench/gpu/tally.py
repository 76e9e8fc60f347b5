"""A pytest plugin that reports each test to the parent process."""

import os

from bench.gpu.child import emit

_IS_CONTROLLER = "PYTEST_XDIST_WORKER" not in os.environ


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)


def pytest_runtest_logreport(report):
    if not _IS_CONTROLLER or (report.passed and report.when != "call"):
        return
    if report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
    elif crash := getattr(report.longrepr, "reprcrash", None):
        reason = crash.message
    else:
        reason = report.longreprtext.rpartition("\n")[2]
    emit(test=report.nodeid, outcome=report.outcome, reason=reason)


def pytest_sessionfinish(exitstatus):
    if _IS_CONTROLLER:
        emit(exit_status=int(exitstatus))
