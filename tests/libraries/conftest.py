"""These tests have an environment of their own, which `make test-libraries` sets up."""

import os

os.environ.setdefault("MPLBACKEND", "Agg")
