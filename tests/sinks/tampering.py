"""The slips that put other bytes in a trace: a partial restore, a wrong copy, a flipped bit."""

import shutil

BLOCK = 4096
KINDS = ("older version", "neighbour", "other run", "one byte")


def copy_trace(source, target):
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    return target


def parts_of(store):
    """Return the bytes of each of a trace's files, or of each block if it is a single file."""
    if store.is_file():
        data = store.read_bytes()
        return {at: data[at : at + BLOCK] for at in range(0, len(data), BLOCK)}
    files = sorted(path for path in store.rglob("*") if path.is_file())
    return {path.relative_to(store): path.read_bytes() for path in files}


def tamper(store, kind, chance, older, other_run):
    """Change one part of a trace, and return its name. `older` has earlier `parts_of` it."""
    parts, options = parts_of(store), []
    names = [name for name in parts if any(parts[name])]
    if kind == "one byte":
        data = bytearray(parts[name := chance.choice(names)])
        data[chance.randrange(len(data))] ^= chance.randrange(1, 256)
        options = [(name, bytes(data))]
    elif kind == "neighbour":
        options = [(a, parts[b]) for i, a in enumerate(names) for b in names[max(i - 1, 0) : i + 2]]
    else:
        versions = older if kind == "older version" else [other_run]
        options = [(name, each[name]) for each in versions for name in names if name in each]
    if not (options := [(name, data) for name, data in options if data != parts[name]]):
        return None
    name, data = chance.choice(options)
    if store.is_dir():
        (store / name).write_bytes(data)
    else:
        with store.open("r+b") as file:
            file.seek(name)
            file.write(data)
    return str(name)
