import gc
import os
import shutil
import uuid
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import s3_server
import tracekit
from support import ROOT, SINKS

collect_ignore = ["libraries"]  # `make test-libraries` runs these.

os.environ.setdefault("MPLBACKEND", "Agg")
# For models this small, PyTensor's compilers take far longer than they save.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=,linker=py")
os.environ.setdefault("TRACEKIT_COMPILE_CACHE", str(ROOT / ".pytest_cache/compiled"))
if version("jaxlib").startswith("0.10."):
    # Its older code generator compiles in half the time. Later versions are tested as they come.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

# No S3 client may find the developer's own keys, or look for any.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each run would search every imported module for garbage


@pytest.fixture(scope="module", autouse=True)
def frozen_afterwards():
    """Hide what a module leaves in JAX's caches from the garbage collector, for the same reason."""
    from tracekit.models.jax_private import forget_converted_arrays

    yield
    forget_converted_arrays()  # It cannot find them once they are frozen.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def early_s3_server(request):
    """It is of no use for its first half minute, in which other tests can run."""
    if shutil.which("weed") and any("s3_port" in t.fixturenames for t in request.session.items):
        request.getfixturevalue("s3_port")


@pytest.fixture(autouse=True)
def same_precision_afterwards():
    """Commands and examples that run in this process may set float64, as if it were their own."""
    import jax  # only now that XLA_FLAGS is set

    variable, uses_x64 = os.environ.get("JAX_ENABLE_X64"), jax.enable_x64.get_global()
    yield
    jax.config.update("jax_enable_x64", uses_x64)
    if variable is None:
        os.environ.pop("JAX_ENABLE_X64", None)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "run.zarr"


@pytest.fixture(params=SINKS)
def sink(request):
    return request.param


@pytest.fixture
def store(tmp_path, sink):
    """A target for `sink`."""
    return tmp_path / f"run{SINKS[sink]}"


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if (weed := shutil.which("weed")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS (weed) is not installed")
    folder = tmp_path_factory.mktemp("s3")
    with s3_server.running_server(weed, folder) as port:
        yield port
    shutil.rmtree(folder)


@pytest.fixture
def s3(s3_port, tmp_path, monkeypatch):
    """An empty prefix, and the options that reach it."""
    s3_server.await_settled(s3_port)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "cache"))
    prefix = f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex[:8]}"
    return SimpleNamespace(prefix=prefix, options=s3_server.options_for(s3_port))


@pytest.fixture
def relay(s3_port, monkeypatch):
    """With the pauses between retries cut short."""
    monkeypatch.setattr("tracekit.sinkkit.remote.RETRY_PAUSES", (0.01,) * 3)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    quick = {"max_retries": 6, "initial_delay": "1ms", "max_delay": "2ms"}
    monkeypatch.setattr("tracekit_tensorstore.kvstore.RETRIES", quick)
    with s3_server.relay(s3_port) as server:
        yield server


@pytest.fixture
def check_only(tmp_path, monkeypatch, caplog):
    """Call `sample` up to its checks of the data, and assert that none of those was skipped."""

    class Passed(BaseException):
        pass

    def stop(*_, **__):
        raise Passed

    def check_only(model, *args, **options):
        with monkeypatch.context() as patch, caplog.at_level("DEBUG", "tracekit.models.checks"):
            patch.setattr("tracekit.samplers.jax_sampler.build_schema", stop)
            with pytest.raises(Passed):
                tracekit.sample(
                    model, tmp_path / "checked.zarr", args, warmup=0, progress=False, **options
                )
        skipped = [record for record in caplog.records if "Checking" in record.getMessage()]
        assert not skipped, caplog.text

    return check_only
