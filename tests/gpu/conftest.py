def pytest_terminal_summary(terminalreporter):
    """Print what the tests of `make gpu-compile` counted in a leapfrog step."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    rows = [row for report in reports for name, row in report.user_properties if name == "step"]
    for name, kernels, waits in sorted(rows):
        terminalreporter.line(f"{name}: {kernels:.0f} kernels and {waits:g} host waits a step")
