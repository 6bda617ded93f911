"""Stan's CSV files. tests/fixtures/cmdstan/make.sh made them with CmdStan 2.39 and RStan 2.32."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from support import ROOT, assert_same_bits, snapshot, store_arrays
from tracekit.cli import main
from tracekit.read.importers.cmdstan import files, values

FILES = ROOT / "tests/fixtures/cmdstan"
CHAINS = [FILES / "chain_1.csv", FILES / "chain_2.csv"]
STATISTICS = {
    "lp": "lp__",
    "acceptance_rate": "accept_stat__",
    "step_size": "stepsize__",
    "tree_depth": "treedepth__",
    "n_steps": "n_leapfrog__",
    "diverging": "divergent__",
    "energy": "energy__",
}
no_warning = pytest.mark.filterwarnings("error::tracekit.TracekitWarning")


@pytest.fixture
def copies(tmp_path):
    return [tmp_path / shutil.copy(path, tmp_path) for path in CHAINS]


def assert_same_draws(one, another):
    assert set(one.groups) == set(another.groups)
    for group in one.groups:
        assert_same_bits(one[group], another[group])


@no_warning
@pytest.mark.parametrize("run", ["chain", "thinned", "precise"])
def test_values_equal_cmdstanpys(run):
    cmdstanpy = pytest.importorskip("cmdstanpy")
    fit = cmdstanpy.from_output_files(sorted(FILES.glob(f"{run}*")))
    trace, with_warmup = tracekit.open(FILES / f"{run}*.csv"), run == "thinned"
    assert trace.status == "complete"

    def ours(group, name):
        """Return the draws as CmdStanPy has them: chain after chain, each with its warmup."""
        parts = [trace["warmup_" + group][name]] if with_warmup else []
        joined = np.concatenate([*parts, trace[group][name]], axis=1)
        return joined.reshape(-1, *joined.shape[2:])

    theirs = {
        name: fit.stan_variable(name, inc_warmup=with_warmup) for name in fit.metadata.stan_vars
    }
    np.testing.assert_array_equal(ours("log_likelihood", "log_lik"), theirs.pop("log_lik"))
    pair, nested = theirs.pop("pair"), theirs.pop("nested")
    theirs |= {"pair.1": [p[0] for p in pair], "pair.2": [p[1] for p in pair]}
    theirs["nested.1"] = [[each[0] for each in row] for row in nested]
    theirs |= {f"nested.2.{i + 1}": [[e[1][i] for e in row] for row in nested] for i in (0, 1)}
    assert set(trace.posterior) == set(theirs)
    for name, expected in theirs.items():
        np.testing.assert_array_equal(ours("posterior", name), np.array(expected), strict=True)
    table = fit.draws(inc_warmup=with_warmup, concat_chains=True)
    for name, column in STATISTICS.items():
        expected = table[:, fit.column_names.index(column)]
        np.testing.assert_array_equal(ours("sample_stats", name), expected)


@no_warning
@pytest.mark.parametrize(
    ("name", "warmup", "draws"),
    [("thinned_1", 9, 7), ("unadapted", 4, 5), ("fixed", 0, 5), ("rstan_2", 13, 18)],
)
def test_warmup_is_apart_and_each_element_is_at_its_indexes(tmp_path, name, warmup, draws):
    without_marker = tmp_path / "edited.csv"
    text = (FILES / f"{name}.csv").read_text()
    without_marker.write_text(text.replace("# Adaptation terminated\n", ""))
    for trace in map(tracekit.open, (FILES / f"{name}.csv", without_marker)):
        assert (trace.status, trace.draws) == ("complete", draws)
        assert (trace.warmup_posterior.sizes["draw"] if warmup else 0) == warmup
        assert ("warmup_posterior" in trace.groups) == bool(warmup)
        offsets = (trace.posterior["table"] - trace.posterior["mu"])[0, -1]
        np.testing.assert_allclose(offsets, [[11, 12, 13], [21, 22, 23]], atol=1e-3)
        np.testing.assert_array_equal(trace.posterior["special"][0, 0], [np.nan, np.inf, -np.inf])


@no_warning
def test_values_equal_those_that_rstan_returned():
    table = tracekit.open(FILES / "rstan_?.csv").posterior["table"].values.reshape(-1, 2, 3)
    for label, expected in pd.read_csv(FILES / "rstan_table.csv").items():
        i, j = json.loads(label.removeprefix("table"))
        np.testing.assert_allclose(table[:, i - 1, j - 1], expected, rtol=1e-5)


def test_statistics_have_arvizs_types_and_know_the_depth_limit(copies):
    for path in copies:
        path.write_text(path.read_text().replace("max_depth = 10", "max_depth = 2"))
    stats = tracekit.open(copies).sample_stats
    assert (stats["diverging"].dtype, stats["n_steps"].dtype) == (bool, int)
    np.testing.assert_array_equal(stats["reached_max_treedepth"], stats["tree_depth"] >= 2)
    assert 0 < stats["reached_max_treedepth"].mean() < 1


@no_warning
def test_generated_quantities_open_too():
    generated, fitted = (tracekit.open(FILES / f"{name}.csv") for name in ("generated", "precise"))
    np.testing.assert_allclose(*(t.log_likelihood["log_lik"] for t in (generated, fitted)), 1e-7)


@no_warning
def test_a_list_a_pattern_a_folder_and_a_url_are_the_same_run(tmp_path):
    (folder := tmp_path / "run [1]").mkdir()
    for source, name in zip(CHAINS, ["out_2.csv", "out_10.CSV"], strict=True):
        shutil.copy(source, folder / name)
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name.lower()}", source.read_bytes())
    shutil.copy(FILES / "diagnostic.csv", folder)
    (folder / "data.csv").write_text("x,y\n1,2\n")
    expected = tracekit.open(CHAINS)
    for target in (folder, folder / "out_*", f"memory://{tmp_path.name}/out_*.csv"):
        assert_same_draws(expected, tracekit.open(target))
    assert_same_draws(expected.select_chains([1, 0]), tracekit.open(CHAINS[::-1]))
    assert_same_draws(expected, pickle.loads(pickle.dumps(expected)))
    assert_same_draws(expected, tracekit.convert(folder, folder / "run.zarr", progress=False))


@no_warning
def test_crlf_gzip_and_other_spellings_of_nan_change_nothing(tmp_path):
    first, second = (path.read_bytes() for path in CHAINS)
    edited = first.replace(b"\n", b"\r\n").replace(b",nan,inf,-inf", b",NaN,+inf,-Inf")
    (tmp_path / "a.csv").write_bytes(edited + b"\r\n")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(second))
    assert_same_draws(tracekit.open(CHAINS), tracekit.open(tmp_path))


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
@given(st.floats(0.15, 1), st.booleans())
def test_a_run_killed_at_any_byte_shows_its_whole_lines(tmp_path_factory, share, compressed):
    content, whole = (FILES / "thinned_1.csv").read_bytes(), tracekit.open(FILES / "thinned_1.csv")
    kept = content[: int(share * len(content))]
    rows = sum(files.is_row(line) for line in kept.splitlines(True) if line.endswith(b"\n")) - 1
    path = tmp_path_factory.mktemp("killed") / ("out.csv.gz" if compressed else "out.csv")
    path.write_bytes(gzip.compress(kept)[:-8] if compressed else kept)
    if rows < 0:
        with pytest.raises(tracekit.TargetError, match="no header"):
            tracekit.open(path)
        return
    trace = tracekit.open(path)
    assert (trace.draws, trace.status) == (max(rows - 9, 0), "stopped" if rows < 16 else "complete")
    for group, count in {"posterior": trace.draws, "warmup_posterior": min(rows, 9)}.items():
        if count:
            assert_same_bits(trace[group], whole[group].isel(draw=slice(count)))


@pytest.mark.parametrize("compressed", [False, True])
def test_a_file_that_an_editor_on_windows_saved_reads_the_same(tmp_path, compressed):
    content = b"\xef\xbb\xbf" + Path(CHAINS[0]).read_bytes().replace(b"\n", b"\r\n")
    path = tmp_path / ("out.csv.gz" if compressed else "out.csv")
    path.write_bytes(gzip.compress(content) if compressed else content)
    assert_same_draws(tracekit.open(path), tracekit.open(CHAINS[0]))


def test_chains_of_unequal_length_keep_all_their_draws(copies, target):
    lines = copies[1].read_bytes().splitlines(keepends=True)
    copies[1].write_bytes(b"".join(lines[:-15]) + lines[-15][:-3])
    with pytest.warns(match=r"last line of 'chain_2.csv'.*30, 20 draws.*first 20"):
        copy = tracekit.convert(copies, target, progress=False)
    assert (copy.chain_draws, copy.status) == ((30, 20), "stopped")
    assert_same_draws(copy.select_chains([0]), tracekit.open(CHAINS[0]))
    assert_same_draws(copy, tracekit.open(CHAINS).select(draws=slice(20)))


@given(st.data())
def test_any_part_of_any_array_is_read_from_blocks_of_any_height(tmp_path_factory, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), max_size=3)))
    expected = np.arange(7.0 * np.prod(shape, dtype=int)).reshape(7, *shape)
    names = ["".join(f".{i + 1}" for i in index[::-1]) for index in np.ndindex(shape[::-1])]
    rows = [f"0,1,{','.join(map(str, draw.ravel('F')))}\n" for draw in map(np.asarray, expected)]
    path = tmp_path_factory.mktemp("parts") / "out.csv"
    path.write_text(f"lp__,accept_stat__,{','.join('x' + n for n in names)}\n{''.join(rows)}")
    index = tuple(data.draw(st.slices(size)) for size in expected.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "_MAX_BLOCK_ROWS", data.draw(st.integers(1, 8)))
        patch.setattr("tracekit.read.importers.cmdstan.run._READ_BYTES", 400)
        np.testing.assert_array_equal(
            tracekit.open(path).posterior["x"][0, *index], expected[index]
        )


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
@pytest.mark.parametrize("command", ["summary", "loo", "report", "convert", "export"])
def test_a_command_reads_each_file_twice_and_changes_none(copies, monkeypatch, command):
    reads, lines_of, folder = [], files.lines_of, copies[0].parent
    for module in (files, values):
        monkeypatch.setattr(module, "lines_of", lambda t: reads.append(str(t)) or lines_of(t))
    before = snapshot(folder)
    monkeypatch.chdir(folder)
    output = {"convert": ["run.nc"], "export": ["draws.parquet"]}.get(command, [])
    assert main([command, *map(str, copies), *output]) == 0
    assert sorted(reads) == sorted(2 * [*map(str, copies)])
    assert snapshot(folder).items() >= before.items()


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_loo_takes_log_lik(tmp_path):
    stan = tracekit.open(CHAINS)
    groups = {"log_likelihood": {"y": stan.log_likelihood["log_lik"].values}}
    own = store_arrays(tmp_path / "own.zarr", {"mu": stan.posterior["mu"].values}, groups=groups)
    found, expected = (tracekit.loo(each, reff=1, progress=False) for each in (CHAINS, own))
    np.testing.assert_allclose(found.elpd_i, expected.elpd_i)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["optimize.csv"], r"optimisation \(method=optimize\)"),
        (["variational.csv"], r"variational inference \(method=variational\)"),
        (["pathfinder.csv"], "method=pathfinder"),
        (["laplace.csv"], "method=laplace"),
        (["diagnostic.csv"], "diagnostic_file"),
        (["rstan_table.csv"], "not a file of Stan's draws"),
        (["chain_1.csv", "fixed.csv"], "different columns"),
        (["chain_1.csv", "chain_3.csv"], "no CSV file at .*chain_3"),
        (["nothing_*.csv"], "no trace at"),
    ],
)
def test_other_files_are_refused_by_name(names, message):
    with pytest.raises(tracekit.TargetError, match=message):
        tracekit.open([FILES / name for name in names])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",nan,", ",", r"Line \d+ of .* has 62 values, and its header has 63"),
        (",nan,", ",oops,", "Row 1 of the draws .*not a number .*'oops'"),
        (",nan,", ",,", "Row 1 of the draws .*not a number"),
        ("table.2.3", "table.2.9", "columns of 'table' .* whole array"),
        ("z.imag", "z.real", "columns of 'z'"),
        ("# Adaptation terminated", "lp__,accept_stat__", "second header"),
    ],
)
def test_damage_is_an_error_that_says_where(copies, old, new, message):
    copies[0].write_text(copies[0].read_text().replace(old, new, 1))
    with pytest.raises(tracekit.TargetError, match=message):
        tracekit.open(copies[0]).posterior.load()


def test_a_file_may_grow_after_it_is_opened_but_not_be_replaced(copies):
    growing, replaced = map(tracekit.open, copies)
    copies[0].write_bytes(CHAINS[0].read_bytes() + b"1,2,3")
    shutil.copy(CHAINS[0], copies[1])
    assert_same_draws(growing, tracekit.open(CHAINS[0]))
    with pytest.raises(tracekit.TargetError, match="overwritten"):
        replaced.posterior.load()


def test_signs_of_a_repeated_chain_or_of_other_data_are_reported(copies):
    with pytest.warns(match="end with the same draw"):
        tracekit.open([CHAINS[0], copies[0]])
    copies[1].write_text(
        copies[1].read_text().replace("file =  (Default)\n# init", "file = b\n# init")
    )
    with pytest.warns(match="different data files"):
        tracekit.open(copies)


def test_a_forgotten_output_does_not_replace_the_last_chain(copies, capsys):
    assert main(["export", *map(str, copies)]) == 1
    assert "has Stan's draws" in capsys.readouterr().err
    assert copies[1].read_bytes() == CHAINS[1].read_bytes()
