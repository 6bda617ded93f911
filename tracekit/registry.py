"""Finding sinks through the `tracekit` entry-point group, and opening one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import pluggy

from tracekit.errors import InputError, SinkError, TracekitError, TracekitWarning
from tracekit.protocol import PROTOCOL_VERSION, SinkInfo
from tracekit.target import Target
from tracekit.validation import describe, listing, suggestion
from tracekit.waiting import preserve_interrupts


@dataclass(frozen=True)
class InstalledSink:
    """A sink's name, who provides it, and either its `SinkInfo` or why it cannot be used."""

    name: str
    provider: str
    info: SinkInfo | None
    problem: str | None = None


class _Hooks:
    """The one hook that a plugin implements."""

    @pluggy.HookspecMarker("tracekit")
    def tracekit_sinks(self) -> list[SinkInfo]:  # type: ignore[empty-body]
        """Return the sinks that this plugin provides."""


def sinks() -> dict[str, InstalledSink]:
    """Return every installed sink by name, without importing any backend.

    Each has a `name`, a `provider` and its `SinkInfo` as `info`. For one that cannot be used,
    `problem` says why.
    """
    found: dict[str, InstalledSink] = {}
    for entry in entry_points(group="tracekit"):
        for sink in _load(entry):
            if (other := found.get(sink.name)) is not None:
                providers = f"{other.provider} and {sink.provider}"
                problem = f"it is provided by both {providers}. Uninstall one of them."
                sink = InstalledSink(sink.name, providers, other.info or sink.info, problem)
            found[sink.name] = sink
    return dict(sorted(found.items()))


def choose_sink(target: Target, sink: str | SinkInfo | None) -> SinkInfo:
    """Return the sink that was asked for, or else the one that the target's name selects."""
    if isinstance(sink, SinkInfo):
        chosen = _check_version(sink, "the caller")
    elif sink is None:
        chosen = _select_by_name(target, sinks())
    elif isinstance(sink, str):
        installed = sinks()
        if sink not in installed:
            raise SinkError(f"No sink is named {sink!r}. {suggestion(sink, installed)}")
        chosen = installed[sink]
    else:
        raise InputError(f"sink must be a name such as 'zarr', or a SinkInfo, not {sink!r}.")
    if chosen.info is None or chosen.problem:
        raise SinkError(f"The sink {chosen.name!r} cannot be used: {chosen.problem}")
    if not chosen.info.reaches(target.scheme):
        raise SinkError(
            f"The sink {chosen.name!r} cannot reach {target.scheme}:// targets. "
            "Use a local path, or another sink: `tracekit sinks` lists them."
        )
    return chosen.info


@contextlib.contextmanager
def sink_errors(doing: str, advice: str) -> Iterator[None]:
    """Turn a backend's exception into a `SinkError`: "Could not {doing}: {cause}. {advice}"."""
    try:
        with preserve_interrupts():
            yield
    except (TracekitError, TracekitWarning):  # The user may have made warnings into errors.
        raise
    except ImportError as error:
        raise SinkError(f"Could not {doing}: {describe(error)}. Install that package.") from error
    except Exception as error:
        raise SinkError(f"Could not {doing}: {describe(error)}. {advice}") from error


def _load(entry: EntryPoint) -> list[InstalledSink]:
    """Load one plugin's sinks, with a manager of its own so that its faults affect no other."""
    provider = f"{entry.dist.name if entry.dist else entry.name} ({entry.value})"
    try:
        manager = pluggy.PluginManager("tracekit")
        manager.add_hookspecs(_Hooks)
        manager.register(entry.load())
        infos = [info for result in manager.hook.tracekit_sinks() for info in result]
        if not infos or not all(isinstance(info, SinkInfo) for info in infos):
            raise TypeError("it needs a tracekit_sinks() hook that returns a list of SinkInfo")
        return [_check_version(info, provider) for info in infos]
    except (Exception, SystemExit) as error:
        problem = f"{provider} failed to load ({describe(error)}). Repair or uninstall it."
        return [InstalledSink(entry.name, provider, None, problem)]


def _check_version(info: SinkInfo, provider: str) -> InstalledSink:
    """Describe a sink, with a problem if it was written for another version of the protocol."""
    problem = None
    if info.protocol_version != PROTOCOL_VERSION:
        problem = (
            f"{provider} speaks protocol {info.protocol_version!r}, and this tracekit speaks "
            f"{PROTOCOL_VERSION}. Upgrade the older of the two."
        )
    return InstalledSink(info.name, provider, info, problem)


def _select_by_name(target: Target, installed: dict[str, InstalledSink]) -> InstalledSink:
    """Return the one sink that takes the target's ending or, failing that, its scheme."""
    name = str(target).rstrip("/").lower()
    known = [(sink, sink.info) for sink in installed.values() if sink.info]
    matches = [sink for sink, info in known if name.endswith(tuple(info.suffixes))]
    if target.scheme and not matches:
        matches = [sink for sink, info in known if info.reaches(target.scheme)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = listing(sink.name for sink in matches)
        raise SinkError(f"The sinks {names} all take {target}. Name one with the sink option.")
    endings = listing(suffix for _, info in known for suffix in info.suffixes)
    broken = "".join(f" Note that {s.problem}" for s in installed.values() if s.info is None)
    raise SinkError(
        f"No installed sink recognises {target}. End its name with one of {endings}, "
        f"or name a sink with the sink option.{broken}"
    )
