"""After a fault in a real process, the map is that of an undisturbed run."""

import os
import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path

import dask
import psutil
import pytest
from mosaics import assert_expected_map, get_mosaic_model, replace_mosaic_file
from processes import Cluster, simulate_missing_package, start_client_process, suspend_processes
from servers import BUCKET, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.execution import progress, worker
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.maps.staging import WorkDirectory

pytestmark = pytest.mark.slow

TILE_COUNT = 30
MAP_FILE_NAMES = ["map.qml", "map.tif", "map.tif.aux.xml"]
TILE_OPTIONS = {"tile_size": 128}


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "map.tif").write_text("previous")
    return path


def resume_classify(ortho, output):
    """Resume with other workers and no tile size, check the map, and return the tiles run."""
    assert output.read_text() == "previous"
    summary = mg.classify(ortho, get_mosaic_model(), output, overwrite=True, workers=3)
    assert_expected_map(output)
    assert sorted(path.name for path in output.parent.iterdir()) == MAP_FILE_NAMES
    return summary.tiles_run


@pytest.mark.parametrize(
    ("fraction", "stop_signal"),
    [(0.1, signal.SIGINT), (0.5, signal.SIGTERM), (0.8, signal.SIGKILL)],
)
def test_classify_keeps_its_tiles_when_stopped(ortho, model_file, output, fraction, stop_signal):
    arguments = "classify", ortho, model_file, output
    with start_client_process(
        *arguments, pause_at=fraction, overwrite=True, **TILE_OPTIONS
    ) as process:
        process.send_signal(stop_signal)
        assert process.wait(60) == -stop_signal
    # The threads also stage the tiles that were in flight when the client paused.
    assert resume_classify(ortho, output) <= TILE_COUNT - int(fraction * TILE_COUNT)


KILL_IN_MERGE_SCRIPT = """
import os
from mrhmm_geo.maps import cog
original = cog.merge_fragments
should_kill = iter([False, False, True])
def merge_or_kill(*arguments):
    return os.kill(os.getpid(), 9) if next(should_kill) else original(*arguments)
cog.merge_fragments = merge_or_kill
"""
KILL_AT_RENAME_SCRIPT = """
import os
def kill_on_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("map.tif"):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill_on_rename)
"""


@pytest.mark.parametrize(
    "setup", [KILL_IN_MERGE_SCRIPT, KILL_AT_RENAME_SCRIPT], ids=["merge", "rename"]
)
def test_classify_resumes_after_a_kill_in_the_final_write(ortho, model_file, output, setup):
    arguments = "classify", ortho, model_file, output
    with start_client_process(*arguments, setup=setup, overwrite=True, **TILE_OPTIONS) as process:
        assert process.wait(120) == -signal.SIGKILL
    assert resume_classify(ortho, output) == 0


@pytest.mark.parametrize("step", ["tiles", "write"])
def test_classify_resumes_after_a_full_disk(ortho, model_file, output, tmp_path, step):
    mg.classify(
        ortho, get_mosaic_model(), tmp_path / "reference.tif", keep_tiles=True, **TILE_OPTIONS
    )
    largest_tile_size = max(path.stat().st_size for path in tmp_path.glob("*.work/*.tile"))
    size_limit = largest_tile_size - 1 if step == "tiles" else largest_tile_size
    setup = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))"
    )
    arguments = "classify", ortho, model_file, output
    with start_client_process(*arguments, setup=setup, overwrite=True, **TILE_OPTIONS) as process:
        assert "OSError" in process.stderr.read()
        assert process.wait() == 1
    assert not list(output.parent.glob("*.partial"))
    assert (resume_classify(ortho, output) == 0) == (step == "write")


def test_featurize_resumes_after_a_kill(ortho, tmp_path):
    store = tmp_path / "store.zarr"
    setup = "from mrhmm_geo.api import featurize; featurize._CHECKPOINT_TIME_FRACTION = 1e9"
    with start_client_process("featurize", ortho, store, pause_at=0.8, setup=setup, **TILE_OPTIONS):
        pass
    with pytest.raises(mg.InputError, match="unfinished"):
        mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert mg.featurize(ortho, store, **TILE_OPTIONS).tiles_run == 0.2 * TILE_COUNT
    mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert_expected_map(tmp_path / "map.tif")


@pytest.fixture(scope="module")
def started_cluster(tmp_path_factory, model_file):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(started_cluster):
    started_cluster.scale(2)
    return started_cluster


def test_classify_supports_workers_in_another_directory(cluster, ortho, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.featurize("ortho", "store.zarr", client=cluster.client, tile_size=256)
    mg.classify("store.zarr", get_mosaic_model(), "map.tif", client=cluster.client, tile_size=256)
    assert_expected_map(tmp_path / "map.tif")


@pytest.mark.parametrize("kill_count", [1, 2], ids=["one", "all"])
def test_classify_survives_killed_workers(cluster, ortho, output, kill_count):
    def inject_fault(description, completed, total):
        if (description, completed) == ("Classifying", 8):
            cluster.kill_workers(kill_count)
            cluster.scale(1)

    with progress.register_listener(inject_fault):
        mg.classify(
            ortho, get_mosaic_model(), output, client=cluster.client, overwrite=True, **TILE_OPTIONS
        )
    assert len(cluster.workers) == 1
    assert_expected_map(output)


@pytest.fixture
def short_reply_timeout(monkeypatch):
    monkeypatch.setattr("mrhmm_geo.execution.dispatch._MAX_REPLY_TIMEOUT_SECONDS", 0.5)


def get_options(cluster):
    return {"client": cluster.client, "overwrite": True, "timeout": 120, **TILE_OPTIONS}


def suspend_at_tile(stack, process, tile_count):
    def inject_fault(description, completed, total):
        if (description, completed) == ("Classifying", tile_count):
            stack.enter_context(suspend_processes(process))

    return progress.register_listener(inject_fault)


@pytest.mark.parametrize("tile_count", ["start", 1])
def test_classify_excludes_a_suspended_worker(
    cluster, short_reply_timeout, ortho, output, caplog, tile_count
):
    with ExitStack() as stack, suspend_at_tile(stack, cluster.workers[0], tile_count):
        if tile_count == "start":
            stack.enter_context(suspend_processes(cluster.workers[0]))
        mg.classify(ortho, get_mosaic_model(), output, **get_options(cluster))
    assert "reply" in caplog.text
    assert_expected_map(output)


def test_map_survives_a_worker_suspended_in_a_shared_chunk(cluster, short_reply_timeout):
    def suspend_first_caller(marker):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return 100

    shared_chunk = dask.delayed(suspend_first_caller)(cluster.directory / "suspended")
    executor = Executor(cluster.client, timeout=120)
    try:
        results = list(
            executor.map(lambda x, _: x, range(9), prepare=lambda item: shared_chunk + item)
        )
    finally:
        cluster.resume_workers()
    assert sorted(results) == [(item, 100 + item) for item in range(9)]


@pytest.mark.parametrize("persisted", [False, True])
def test_classify_reads_a_lazy_array_despite_a_suspended_worker(
    cluster, short_reply_timeout, ortho, output, persisted
):
    image = mg.open_mosaic(ortho).copy(deep=True)
    if persisted:
        address_by_pid = {pid: address for address, pid in cluster.client.run(os.getpid).items()}
        image.data = cluster.client.persist(
            image.data, workers=[address_by_pid[cluster.workers[1].pid]]
        )
    with suspend_processes(cluster.workers[0]):
        mg.classify(image, get_mosaic_model(), output, **get_options(cluster))
    assert_expected_map(output)


FAULT_IN_WRITE_SCRIPT = """
import os, pathlib, signal, threading
original = pathlib.Path.open
def open_and_signal(path, mode="r", *arguments, **options):
    file = original(path, mode, *arguments, **options)
    if mode == "r+b":
        pathlib.Path.open = original
        signal.pthread_kill(threading.get_ident(), fault_signal)
    return file
pathlib.Path.open = open_and_signal
"""


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("mrhmm_geo.storage.multipart.MIN_PART_BYTES", 1024)
    monkeypatch.setenv("S3_UPLOAD_PART_MIN_SIZE", "1024")


@pytest.fixture
def expected_bytes(ortho, tmp_path):
    """The file of a run on one local thread."""
    mg.classify(ortho, get_mosaic_model(), path := tmp_path / "ref.tif", workers=1, **TILE_OPTIONS)
    return path.read_bytes()


@pytest.fixture
def local_layers(ortho, tmp_path):
    """The map and the confidence raster of such a run. Each file's record names the latter."""
    path, confidence = tmp_path / "ref.tif", tmp_path / "confidence.tif"
    mg.classify(ortho, get_mosaic_model(), path, confidence=confidence, workers=1, **TILE_OPTIONS)
    return [path.read_bytes(), confidence.read_bytes()]


@pytest.fixture
def client_calls(monkeypatch):
    """The names of the calls by which this process stages a file or writes a part of a map."""
    calls = []

    def record_calls(owner, name):
        original = getattr(owner, name)

        def call_and_record(*arguments):
            calls.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, call_and_record)

    record_calls(WorkDirectory, "save")
    record_calls(WorkDirectory, "read_fragments")
    return calls


def inject_write_fault(cluster, fault_signal):
    """Make one worker send itself `fault_signal` once it has opened the pending map."""
    address, *_ = cluster.client.nthreads()
    names = {"fault_signal": int(fault_signal)}
    cluster.client.run(exec, FAULT_IN_WRITE_SCRIPT, names, workers=[address])
    return address


def wait_until_idle(cluster, address):
    for _ in range(600):
        if not cluster.client.run(worker.list_running_tasks)[address]:
            return
        time.sleep(0.1)
    pytest.fail(f"The worker {address} still runs a task.")


def test_classify_writes_on_workers_despite_one_killed_in_the_write(
    cluster, ortho, output, expected_bytes, small_parts, client_calls
):
    inject_write_fault(cluster, signal.SIGKILL)
    mg.classify(ortho, get_mosaic_model(), output, **get_options(cluster))
    cluster.workers = [process for process in cluster.workers if process.poll() is None]
    assert len(cluster.workers) == 1
    assert client_calls == []
    assert output.read_bytes() == expected_bytes
    assert sorted(path.name for path in output.parent.iterdir()) == MAP_FILE_NAMES


def test_classify_worker_that_resumes_does_not_modify_the_published_map(
    cluster, short_reply_timeout, ortho, output, expected_bytes, small_parts
):
    address = inject_write_fault(cluster, signal.SIGSTOP)
    try:
        mg.classify(ortho, get_mosaic_model(), output, **get_options(cluster))
        assert "stopped" in {psutil.Process(process.pid).status() for process in cluster.workers}
        assert output.read_bytes() == expected_bytes
        output.write_bytes(b"edited")
    finally:
        cluster.resume_workers()
    wait_until_idle(cluster, address)
    assert output.read_bytes() == b"edited"
    assert sorted(path.name for path in output.parent.iterdir()) == MAP_FILE_NAMES


HIDE_DIRECTORY_SCRIPT = """
import pathlib
if directory:
    pathlib.original_str = pathlib.PurePath.__str__
    pathlib.PurePath.__str__ = lambda path: pathlib.original_str(path).replace(directory, other)
else:
    pathlib.PurePath.__str__ = pathlib.original_str
"""


@pytest.mark.parametrize("has_shared_work_dir", [False, True])
def test_classify_writes_on_the_client_if_workers_have_another_directory_at_that_path(
    cluster, ortho, output, tmp_path, expected_bytes, small_parts, client_calls, has_shared_work_dir
):
    other = tmp_path / "disk of a worker"
    (other / "map.tif.work").mkdir(parents=True)
    names = {"directory": str(output.parent), "other": str(other)}
    options = {"work_dir": tmp_path / "shared"} if has_shared_work_dir else {}
    cluster.client.run(exec, HIDE_DIRECTORY_SCRIPT, names)
    try:
        mg.classify(ortho, get_mosaic_model(), output, **get_options(cluster), **options)
    finally:
        cluster.client.run(exec, HIDE_DIRECTORY_SCRIPT, {"directory": ""})
    assert output.read_bytes() == expected_bytes
    assert "read_fragments" in client_calls
    assert ("save" in client_calls) != has_shared_work_dir
    assert [path.name for path in other.rglob("*")] == ["map.tif.work"]


KILL_AFTER_UPLOAD_SCRIPT = """
import os
from mrhmm_geo.storage.multipart import _MultipartUpload
original = _MultipartUpload.write_part
def write_and_kill(*arguments):
    original(*arguments)
    os.kill(os.getpid(), 9)
_MultipartUpload.write_part = write_and_kill
"""


def test_classify_writes_to_s3_on_workers_despite_one_killed_in_the_write(
    ortho, tmp_path, model_file, local_layers, small_parts, client_calls
):
    target, confidence = f"s3://{BUCKET}/map.tif", f"s3://{BUCKET}/confidence.tif"
    with run_s3_server() as s3, closing(Cluster(tmp_path)) as cluster:
        cluster.scale(2)
        address, *_ = cluster.client.nthreads()
        cluster.client.run(exec, KILL_AFTER_UPLOAD_SCRIPT, {}, workers=[address])
        mg.classify(ortho, model_file, target, confidence=confidence, **get_options(cluster))
        assert len(cluster.client.nthreads()) == 1
        assert client_calls == []
        assert [s3.cat(target), s3.cat(confidence)] == local_layers
        assert mg.classify(ortho, model_file, target, confidence=confidence).up_to_date
        assert len(s3.find(BUCKET)) == 6
        assert s3.list_multipart_uploads(BUCKET) == []
        assert s3.info(target)["ContentType"] == "image/tiff"
        assert s3.info(f"{target}.aux.xml")["ContentType"] == "application/xml"


SIGNAL_IN_UPLOAD_SCRIPT = """
import os
from mrhmm_geo.storage.multipart import _MultipartUpload
_MultipartUpload.seal = lambda *_: os.kill(os.getpid(), {})
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_classify_resumes_from_s3_and_leaves_no_open_upload(
    ortho, model_file, expected_bytes, stop_signal
):
    target = f"s3://{BUCKET}/map.tif"
    setup = SIGNAL_IN_UPLOAD_SCRIPT.format(int(stop_signal))
    with run_s3_server() as s3:
        previous = {f"{BUCKET}/map.tif": b"map", f"{BUCKET}/map.tif.aux.xml": b"sidecar"}
        s3.pipe(previous)
        with start_client_process(
            "classify", ortho, model_file, target, setup=setup, overwrite=True, **TILE_OPTIONS
        ) as process:
            assert process.wait(120) == -stop_signal
        assert s3.cat(list(previous)) == previous
        assert len(s3.list_multipart_uploads(BUCKET)) == (stop_signal == signal.SIGKILL)
        assert mg.classify(ortho, model_file, target, overwrite=True).tiles_run == 0
        assert s3.cat(target) == expected_bytes
        assert s3.find(BUCKET) == [f"{BUCKET}/map.qml", *previous]
        assert s3.list_multipart_uploads(BUCKET) == []


SUSPEND_AFTER_CALL_SCRIPT = """
import importlib, signal, threading
module = importlib.import_module(module)
original = getattr(module, name)
def call_and_suspend(*arguments):
    setattr(module, name, original)
    result = original(*arguments)
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
    return result
setattr(module, name, call_and_suspend)
"""


@pytest.mark.parametrize(
    ("module", "name"),
    [("feature_store.writer", "compute_pyramid_features"), ("feature_store.writer", "check_token")],
)
def test_featurize_worker_that_resumes_does_not_modify_a_newer_store(
    cluster, short_reply_timeout, ortho, tmp_path, module, name
):
    store, (address, *_) = tmp_path / "store.zarr", cluster.client.nthreads()
    names = {"module": f"mrhmm_geo.{module}", "name": name}
    cluster.client.run(exec, SUSPEND_AFTER_CALL_SCRIPT, names, workers=[address])
    try:
        mg.featurize(ortho, store, **get_options(cluster))
        assert "stopped" in {psutil.Process(process.pid).status() for process in cluster.workers}
        for number in range(6):
            replace_mosaic_file(ortho, number)
        mg.featurize(ortho, store, overwrite=True)
        before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    finally:
        cluster.resume_workers()
    wait_until_idle(cluster, address)
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before


def test_map_resubmits_a_straggler(cluster, short_reply_timeout, tmp_path, caplog):
    def simulate_straggler(item, directory):
        if item == 3 and not (directory / "hung").exists():
            (directory / "hung").touch()
            for _ in range(1200):
                if (directory / "released").exists():
                    break
                time.sleep(0.1)
            return "straggler"
        return -item

    results = list(
        Executor(cluster.client, timeout=120).map(simulate_straggler, range(9), tmp_path)
    )
    (tmp_path / "released").touch()
    assert sorted(results) == [(item, -item) for item in range(9)]
    assert "a straggling task on worker tcp://" in caplog.text


@pytest.mark.parametrize("tile_count", ["start", 1])
def test_classify_times_out_and_unlocks_with_a_suspended_scheduler(
    cluster, ortho, output, caplog, tile_count
):
    options = get_options(cluster)
    mg.classify(ortho, get_mosaic_model(), output.parents[1] / "warm.tif", **options)
    with ExitStack() as stack, suspend_at_tile(stack, cluster.scheduler, tile_count):
        if tile_count == "start":
            stack.enter_context(suspend_processes(cluster.scheduler))
        with pytest.raises(TimeoutError, match="3 s, waiting for the scheduler"):
            mg.classify(ortho, get_mosaic_model(), output, **options | {"timeout": 3})
    assert "Waiting for the scheduler" in caplog.text
    assert resume_classify(ortho, output) < TILE_COUNT


def test_classify_needs_the_package_on_the_scheduler_only_for_lazy_arrays(cluster, ortho, output):
    options = get_options(cluster)
    with simulate_missing_package(cluster.client.run_on_scheduler):
        mg.classify(ortho, get_mosaic_model(), output, **options)
        with pytest.raises(mg.InputError, match="The scheduler cannot run mrhmm-geo"):
            mg.classify(mg.open_mosaic(ortho) + 0, get_mosaic_model(), output, **options)
    assert_expected_map(output)


def test_executor_rejects_workers_without_the_package(cluster):
    executor = Executor(cluster.client)
    with simulate_missing_package(cluster.client.run):
        with pytest.raises(mg.InputError, match=r"Worker tcp://\S+ cannot run mrhmm-geo"):
            executor.check_workers()
        with pytest.raises(mg.InputError, match="A worker cannot run mrhmm-geo"):
            list(executor.map(max, [1], 2))


def test_classify_rejects_workers_of_another_version(cluster, ortho, tmp_path, monkeypatch):
    monkeypatch.setattr("mrhmm_geo._version.VERSION", "99")
    with pytest.raises(mg.InputError, match="the client has 99"):
        mg.classify(ortho, get_mosaic_model(), tmp_path / "map.tif", client=cluster.client)


@pytest.mark.skipif(
    not Path("/proc/self/cwd").exists(), reason="needs a path that varies by process"
)
def test_classify_rejects_workers_that_lack_the_inputs(cluster, ortho, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mg.InputError, match=r"cannot see .*0\.tif"):
        mg.classify("/proc/self/cwd/ortho", get_mosaic_model(), "map.tif", client=cluster.client)
