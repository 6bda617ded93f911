"""Opening the CSV files of CmdStan and RStan, which have one chain each, as a trace.

`files.py` finds and scans the files, `columns.py` groups their columns into variables, `values.py`
parses the numbers, and `run.py` puts these together as a tree.
"""
