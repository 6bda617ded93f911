"""Opening other libraries' stores as traces that can only be read.

A store is read in two steps, and each has one file for each case. A *format* opens the files as a
`Tree` of groups and arrays. A *library* then interprets that tree: which draws are really there,
and which are warmup. `interface.py` defines both, and `source.py` lists them. Stan's
run is several files of text, so the package `cmdstan` does both steps for it.
"""
