"""The check for a GPU loses no result to a case that fails or hangs, and goes on where it ended."""

import json

from gpu_check import faults_of, run_part

COMMANDS = {
    "fails": ["-c", "raise SystemExit('no such kernel')"],
    "hangs": ["-c", "import time; time.sleep(600)"],
    "measures": ["-c", "print('compiling'); print('{\"ess_per_second\": 12.5}')"],
}


def test_each_part_appends_what_it_had_time_for(tmp_path):
    record = tmp_path / "results.jsonl"
    assert list(run_part(COMMANDS, record, seconds=3, case_seconds=3)) == ["fails"]
    results = run_part(COMMANDS, record, seconds=600, case_seconds=3)
    stored = [json.loads(line) for line in record.read_text().splitlines()]
    assert [each["outcome"] for each in stored] == ["failed", "timed out", "ok"]
    assert "no such kernel" in stored[0]["output"]
    assert faults_of(results) == ["'fails' failed.", "'hangs' timed out."]
    assert "| 12.5 |" in record.with_suffix(".md").read_text()


def test_each_missed_target_is_a_fault():
    def faults(ess_per_second, device_mib, storage_share):
        figures = {
            "irt": {"ess_per_second": ess_per_second, "device_mib": 100},
            "irt, NumPyro": {"ess_per_second": 10},
            "irt, longer": {"device_mib": device_mib, "storage_share": storage_share},
        }
        return faults_of({name: {"outcome": "ok", **each} for name, each in figures.items()})

    assert faults(31, 104, 0.019) == []
    assert len(faults(29, 106, 0.021)) == 3
