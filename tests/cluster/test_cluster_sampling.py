import os
import signal
import sys
import threading
import time

import pytest
from clusters import OPTIONS, SLOW, Y, model, pids, run, run_model

import tracekit
from fake_sampler import Fake
from interruptions import assert_same_run
from support import committed, kill_once, snapshot, spy_sink, wait_until, write
from tracekit.cli import main
from tracekit.trace import view_of

pytestmark = pytest.mark.filterwarnings("ignore:Stopped by")


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone") / "run.zarr")


@pytest.fixture
def place(request, target):
    sink, _, remote = request.param.partition(" ")
    if not remote:
        return {"target": target, "sink": sink}
    s3 = request.getfixturevalue("s3")
    return {"target": f"{s3.prefix}/run.zarr", "sink": sink, "storage_options": s3.options}


def test_the_draws_are_a_single_machines_and_never_reach_the_client(client, tmp_path, capsys):
    alone, target = run_model(tmp_path / "alone.zarr"), tmp_path / "run.zarr"
    roles = set()
    sink = spy_sink(
        append=lambda block: roles.update(piece.array.role for piece in block),
        read=lambda array, region: roles.add(array.role),
    )
    run_model(target, sink=sink, client=client, progress=True)
    assert_same_run(tracekit.open(target), alone)
    assert "draws" not in roles
    printed = capsys.readouterr().err
    assert "in float64 on 2 workers with cpu" in printed
    assert "chain 2: done, 600/600 draws" in printed
    assert "Checked split R-hat of the log density and 40 parameters" in printed
    assert "3.9 MiB of 3.9 MiB written" in printed
    assert sorted(os.listdir(target)) == sorted(os.listdir(view_of(alone).source.target.location))


@pytest.mark.slow
def test_a_stan_program_needs_no_file_on_the_workers(client, tmp_path, capsys):
    (path := tmp_path / "m.stan").write_text(
        'parameters { real x; } model { if (x > 3) reject("far"); x ~ std_normal(); }'
        "generated quantities { real y = normal_rng(x, 1); }"
    )
    program = tracekit.StanModel(path)
    path.unlink()
    trace = tracekit.sample(program, tmp_path / "run.zarr", client=client)
    assert "Stan rejected a point: far" in capsys.readouterr().err
    assert_same_run(trace, tracekit.sample(program, tmp_path / "alone.zarr"))


def test_the_verdict_names_a_chain_in_another_mode(client, target):
    with pytest.warns(tracekit.TracekitWarning, match=r"In chain 1, 'x' at index .* is -"):
        run(target, Fake(means=(10, -10)), client=client)


@pytest.mark.parametrize("place", ["zarr", "tensorstore on S3"], indirect=True)
@pytest.mark.slow
def test_it_stops_and_resumes_with_and_without_the_cluster(client, alone, place):
    options = {**place, "resume": True, "commit_interval": 0.3}
    trace = run(**options, fake=SLOW, draws=400, client=client, callback=lambda t: t.draws > 0)
    assert (trace.status, trace.reason) == ("stopped", "callback")
    assert 0 < trace.draws < 400
    assert run(**options, draws=450).draws == 450
    assert_same_run(run(**options, client=client), alone)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["tensorstore", "zarr on S3"], indirect=True)
def test_the_chains_of_a_killed_worker_continue_elsewhere(client, alone, place):
    victims = list(pids(client).values())[:1]

    def kill(trace):
        if trace.draws and victims:
            time.sleep(0.2)
            os.kill(victims.pop(), signal.SIGKILL)

    trace = run(**place, fake=SLOW, client=client, commit_interval=0.5, callback=kill)
    assert not victims
    assert_same_run(trace, alone)


@pytest.mark.slow
def test_a_worker_that_is_wrongly_thought_dead_damages_nothing(own_client, alone, target):
    client = own_client
    (address, pid), frozen = next(iter(pids(client).items())), []

    async def give_up(dask_scheduler):
        await dask_scheduler.remove_worker(address, close=False, stimulus_id="test")

    def freeze(trace):
        if trace.draws and not frozen and client.processing([address])[address]:
            os.kill(pid, signal.SIGSTOP)
            frozen.append(client.run_on_scheduler(give_up))

    try:
        run(target, SLOW, client=client, commit_interval=0.5, callback=freeze)
        before = snapshot(target)
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    finally:
        if os.path.exists(f"/proc/{pid}"):
            os.kill(pid, signal.SIGCONT)
    assert frozen
    assert snapshot(target) == before
    assert_same_run(tracekit.open(target), alone)


@pytest.mark.slow
def test_after_the_client_is_killed_its_run_resumes_while_its_workers_still_write(
    client, alone, target, tmp_path
):
    (tmp_path / "pausing_neighbour.py").write_text("import time\ndef pause(*_): time.sleep(0.005)")
    (file := tmp_path / "model.py").write_text(
        "import fake_sampler, pausing_neighbour\n"
        "model = fake_sampler.Fake(before_iteration=pausing_neighbour.pause)"
    )
    flags = ["--warmup=100", "--draws=600", "--chains=3", "--save-warmup", "--precision=float64"]
    command = ["sample", str(file), str(target), *flags, "--resume", "--no-progress"]
    on_cluster = ["--scheduler", client.scheduler.address, "--commit-interval=1"]
    kill_once(
        lambda: any(committed(target)), sys.executable, "-m", "tracekit", *command, *on_cluster
    )
    assert tracekit.open(target).status == "running"
    assert main(command) == 0
    assert_same_run(tracekit.verify(target, progress=False), alone)
    assert not (target / "tracekit_guests").exists()


@pytest.mark.slow
def test_vectorized_groups_and_until_end_as_on_one_machine(client, tmp_path):
    options = {"chains": 5, "group_size": 3, "until": {"ess": 900, "r_hat": 1.05}, "draws": 2000}
    alone = run_model(tmp_path / "alone.zarr", **options)
    assert (alone.reason, alone.settings["chain_method"]) == ("converged", "vectorized")
    assert_same_run(run_model(tmp_path / "run.zarr", client=client, **options), alone)


def test_a_paused_worker_is_passed_over_and_a_slow_sink_still_lets_segments_advance(
    client, alone, target
):
    def set_status(name, dask_worker):
        dask_worker.status = type(dask_worker.status)[name]

    slow = spy_sink(read=lambda array, region: time.sleep(0.3 * (array.role == "state")))
    paused = list(pids(client))[:1]
    run(target, draws=590)
    client.run(set_status, "paused", workers=paused)
    try:
        trace = run(target, sink=slow, resume=True, client=client, commit_interval=0, max_time=100)
    finally:
        client.run(set_status, "running", workers=paused)
    assert_same_run(trace, alone)


@pytest.mark.parametrize("place", ["zarr", "zarr on S3"], indirect=True)
@pytest.mark.slow
def test_a_refit_replaces_the_old_trace_only_once_it_is_ready(client, alone, place):
    def fail(chains, done):
        if done == 5:
            raise RuntimeError("the model failed")

    where = place.pop("target")
    write(where, 7, **place)
    with pytest.raises(Exception, match="the model failed"):
        run(where, Fake(before_iteration=fail), client=client, overwrite=True, **place)
    assert tracekit.open(where, **place).draws == 7
    assert_same_run(tracekit.verify(run(where, client=client, overwrite=True, **place)), alone)


def test_what_cannot_work_is_refused_before_sampling(client, target, tmp_path):
    with pytest.raises(tracekit.SinkError, match="'hdf5' takes one writer at a time"):
        run(tmp_path / "run.nc", client=client)
    with pytest.raises(tracekit.InputError, match="Client, not LocalCluster"):
        run(target, client=client.cluster)
    before = write("memory://only-here.zarr")
    with pytest.raises(tracekit.TargetError, match="A worker cannot see memory://only-here"):
        run("memory://only-here.zarr", client=client, overwrite=True)
    assert before.posterior["x"].load().size
    with pytest.raises(tracekit.TargetError, match="A worker cannot see the trace"):
        tracekit.summary(before, client=client)
    with pytest.raises(tracekit.InputError, match="Did you mean 'z'"):
        run_model(target, client=client, var_names="zz")
    with pytest.raises(tracekit.ModelError, match="ZeroDivisionError") as refusal:
        tracekit.sample(lambda: 1 / 0, target, client=client)
    assert isinstance(refusal.value.__cause__, ZeroDivisionError)
    with pytest.raises(tracekit.ClusterError, match="cannot be sent"):
        tracekit.sample(model, target, (Y, threading.Lock()), client=client, **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_a_store_without_conditional_writes_is_refused_before_sampling(client, tmp_path):
    with pytest.raises(tracekit.TargetError, match="cannot be made conditional"):
        run(f"local://{tmp_path}", sink="zarr", client=client)
    assert not list(tmp_path.iterdir())


def test_the_commands_refuse_a_scheduler_that_is_none(target, capsys):
    write(target)
    assert main(["summary", str(target), "--scheduler", "missing.json"]) == 1
    assert "neither a scheduler file nor an address" in capsys.readouterr().err
