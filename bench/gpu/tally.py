"""A pytest plugin that reports each test to the parent process."""

from bench.gpu.child import emit


def pytest_configure(config):
    """xdist's workers pass their reports to the first process, which alone tells the parent."""
    if hasattr(config, "workerinput"):
        config.pluginmanager.unregister(name=__name__)


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)


def pytest_runtest_logreport(report):
    if report.passed and report.when != "call":
        return
    if report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
    elif crash := getattr(report.longrepr, "reprcrash", None):
        reason = crash.message
    else:
        reason = report.longreprtext.rpartition("\n")[2]
    emit(test=report.nodeid, outcome=report.outcome, reason=reason)


def pytest_sessionfinish(exitstatus):
    emit(exit_status=int(exitstatus))
