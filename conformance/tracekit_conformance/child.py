"""The program of a child process. Its first line of input names its task, and the harness."""

import importlib
import json
import sys

from tracekit_conformance.harness import Harness

if __name__ == "__main__":
    module, task, fields, arguments = json.loads(sys.stdin.readline())
    getattr(importlib.import_module(module), task)(Harness(**fields), *arguments)
