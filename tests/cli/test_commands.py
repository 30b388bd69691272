"""The commands, their output and their exit statuses."""

import csv
import gc
import inspect
import json
import logging
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from mosaics import SHAPE, assert_expected_map, get_expected_map, read_first_band, write_mosaic_file
from servers import inject_faults, run_http_server

import mrhmm_geo as mg
from mrhmm_geo.cli import commands, main

pytestmark = pytest.mark.slow

COMMAND = sys.executable, "-m", "mrhmm_geo"


@pytest.fixture
def working_directory(ortho, model_file, tmp_path, monkeypatch):
    shutil.copy(model_file, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(working_directory, monkeypatch, capsys):
    """A function that runs a command in this process, and returns its status, stdout and stderr."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)

    def run_command(line):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.setattr(sys, "argv", ["mrhmm-geo", *line.split()])
            patch.setattr(logging.root, "handlers", [])
            main()
        return exit_info.value.code, *capsys.readouterr()

    yield run_command
    logging.captureWarnings(False)
    logging.getLogger("mrhmm_geo").setLevel(logging.NOTSET)


def write_job(*lines):
    Path("job.toml").write_text("\n".join(['model = "model.npz"', 'output = "map.tif"', *lines]))


def test_help_imports_no_heavy_library():
    command = sys.executable, "-X", "importtime", *COMMAND[1:], "--help"
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in process.stderr.splitlines()}
    assert "classify" in process.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "rich", "pydantic", "dask", "rasterio", "numba"}


@pytest.mark.parametrize(
    "command_name", [name for name in mg.__all__ if name.islower() and hasattr(commands, name)]
)
def test_command_has_the_parameters_of_its_function(command_name):
    flags = inspect.signature(getattr(commands, command_name)).parameters
    keywords = inspect.signature(getattr(mg, command_name)).parameters
    assert set(flags) - set(keywords) <= {"scheduler", "as_json", "as_csv"}
    assert set(keywords) - set(flags) <= {"client", "hold_unusual"}
    for name in set(flags) & set(keywords):
        assert flags[name].default in (None, inspect.Parameter.empty, keywords[name].default)


def test_commands_train_classify_and_evaluate(cli):
    write_mosaic_file(Path("truth.tif"), get_expected_map()[0][None, 300:, :300], 300, 0)
    train = "train ortho --labels truth.tif --unlabelled 255 --preset paper --bands 1,3 -o m.npz"
    assert "Wrote m.npz" in cli(train)[1]
    assert "m.npz is up to date" in cli(train)[1]
    assert json.loads(cli("info m.npz --json")[1])["bands"] == [1, 3]
    assert "700 x 530 px" in cli("info ortho")[1]
    assert cli("featurize ortho -o a.zarr")[0] == 0
    stored, files = (json.loads(cli(f"info {images} --json")[1]) for images in ("a.zarr", "ortho"))
    assert all(stored[key] == files[key] for key in ("files", "bounds", "bands", "covered_pixels"))

    status, stdout, stderr = cli(
        "classify a.zarr --model model.npz -o map.tif --tile-size 128 --json"
    )
    assert status == 0
    assert json.loads(stdout)["published"]
    assert stderr.count("Classifying: 0 of 30") == stderr.count("Classifying: 30 of 30") == 1
    assert "\x1b" not in stderr
    assert_expected_map("map.tif")
    scores = cli("evaluate map.tif --labels truth.tif --unlabelled 255 --json")[1]
    assert json.loads(scores)["accuracy"] == 1
    rows = csv.DictReader(cli("areas map.tif --csv")[1].splitlines())
    assert [row["name"] for row in rows] == ["water", "forest", "field"]
    assert cli("--version")[:2] == (0, f"mrhmm-geo {mg.__version__}\n")


def test_commands_derive_results_from_a_map(cli):
    assert cli("classify ortho --model model.npz -o map.tif --min-area 20m2")[0] == 0
    assert cli("classify ortho --model model.npz -o old.tif --compress zstd")[0] == 0
    assert "30 points" in cli("sample map.tif --per-class 10 -o points.gpkg")[1]
    assert "has a class yet" in cli("evaluate map.tif --labels points.gpkg --stratified")[2]
    water_polygons = json.loads(
        cli("polygons map.tif --classes water --simplify 0 -o a.gpkg --json")[1]
    )
    rows = list(csv.DictReader(cli("areas map.tif --zones a.gpkg --id name --csv")[1].splitlines()))
    assert len(rows) == 3 * water_polygons["polygons"]
    assert all(float(row["share"]) == (row["name"] == row["zone"]) for row in rows)
    stdout = cli("compare old.tif map.tif --labels a.gpkg --field name -o change.tif")[1]
    assert "new 100.0%" in stdout
    assert "Wrote " in stdout


def test_classify_runs_on_a_scheduler(cli, local_client):
    line = "classify ortho --model model.npz -o map.tif --aoi 500000,3999700,500400,4000000"
    assert cli(f"{line} --scheduler {local_client.scheduler.address}")[0] == 0
    assert (read_first_band("map.tif") == get_expected_map()[0][:300, :400]).all()
    assert sum(local_client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classify ortho -o map.tif", "--model"),
        ("classify absent --model model.npz -o map.tif", "No raster was found"),
        ("classify ortho --model ortho/0.tif -o map.tif", "model"),
        ("classify ortho --model model.npz -o model.npz --overwrite", "would overwrite"),
        ("classify ortho --model model.npz -o map.tif --bands red", "1,2,3"),
        ("classify ortho --model model.npz -o map.tif --effort maximal", "thorough"),
        ("classify ortho --model model.npz -o map.tif --extent 1,2", "--extent is"),
        ("featurize ortho -o a.zarr --workers 2 --scheduler 127.0.0.1:1", "--workers"),
        ("run absent.toml", "cannot be read"),
        ("demo -o model.npz", "local directory"),
    ],
)
def test_main_exits_with_2_for_invalid_input(cli, working_directory, line, message):
    before = set(working_directory.rglob("*"))
    status, stdout, stderr = cli(line)
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert "Traceback" not in stderr
    assert set(working_directory.rglob("*")) == before


def test_info_lists_invalid_files(cli):
    Path("ortho/9.tif").write_bytes(b"no raster")
    status, stdout, _ = cli("info ortho")
    assert status == 2
    assert "9.tif" in stdout


def test_run_exits_with_1_for_a_held_map(cli):
    write_mosaic_file(
        Path("ortho/0.tif"), 255 - read_first_band("ortho/1.tif")[None].repeat(3, 0) // 2
    )
    write_job('images = "ortho"', "hold_unusual = true")
    status, stdout, _ = cli("run job.toml")
    assert status == 1
    assert "0.tif" in stdout
    assert not Path("map.tif").exists()


def test_run_names_flags_in_text_but_not_in_json(cli):
    write_job('images = "ortho"')
    cli("run job.toml")
    for number in 2, 5:
        Path(f"ortho/{number}.tif").unlink()
    assert "pass --skip-gates" in cli("run job.toml")[1]
    assert "`skip_gates=True`" in json.loads(cli("run job.toml --json")[1])["map"]["held"]


def test_main_never_outputs_a_url_token(cli, working_directory):
    with run_http_server(working_directory / "ortho") as url:
        write_job(f'images = "{url}/1.tif?token=SECRET"')
        results = [cli("--debug run job.toml")]
        written = [path.read_bytes() for path in working_directory.glob("map*") if path.is_file()]
        inject_faults("ortho/1.tif", *[403] * 50)
        results.append(cli("--debug run job.toml --force"))  # otherwise nothing is downloaded
        results.append(cli(f"areas map.tif {url}/extra.tif?token=SECRET"))
    assert results[2][0] == 2
    assert "extra.tif" in results[2][2]
    assert results[0][0] == 0
    assert results[1][0] != 0
    assert "1.tif" in results[1][2]
    assert "SECRET" not in str([results, written, Path("map.summary.json").read_text()])


def test_main_exits_with_1_for_another_error(cli, monkeypatch):
    def raise_os_error(map, **options):
        raise OSError("https://user:SECRET@example.invalid/a.tif failed")

    monkeypatch.setattr(mg, "areas", raise_os_error, raising=False)
    status, _, stderr = cli("areas map.tif")
    assert status == 1
    assert "a.tif failed" in stderr
    assert "SECRET" not in stderr
    assert "Traceback" not in stderr


def test_demo_writes_its_files_and_keeps_edited_ones(cli, monkeypatch):
    monkeypatch.setattr("mrhmm_geo.demo.run.SHAPE", (320, 512))
    status, stdout, _ = first = cli("demo")
    assert status == 0
    assert float(stdout.split("Accuracy ")[1].split("%")[0]) > 90
    assert read_first_band("demo/classes.tif").shape == (320, 512)
    assert Path("demo/demo.png").read_bytes().startswith(b"\x89PNG")
    assert cli("demo")[:2] == first[:2]
    for name in "classes.tif", "model.npz", "demo.png", "training.gpkg":
        Path("demo", name).write_text("user data")
        status, _, stderr = cli("demo")
        assert status == 2
        assert name in stderr
        assert Path("demo", name).read_text() == "user data"


@pytest.mark.parametrize(
    ("stop_signal", "cluster"),
    [
        (signal.SIGINT, "workers = 1"),
        (signal.SIGTERM, 'class = "distributed.LocalCluster"\narguments = {n_workers = 1}'),
    ],
)
def test_main_keeps_tiles_and_stops_child_processes_on_a_signal(
    working_directory, stop_signal, cluster
):
    import psutil

    write_job('images = "ortho"', "tile_size = 32", "[cluster]", cluster)
    with psutil.Popen([*COMMAND, "run", "job.toml"], stderr=subprocess.PIPE, text=True) as process:
        try:
            while len(list(working_directory.glob("map.tif.work/*.tile"))) < 3:
                with pytest.raises(psutil.TimeoutExpired):
                    process.wait(0.005)
            children = process.children(recursive=True)
            process.send_signal(stop_signal)
            stderr = process.communicate(timeout=120)[1]
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert process.returncode == 1
    assert f"Stopped by {stop_signal.name}" in stderr
    assert "Traceback" not in stderr
    assert bool(children) == ("class" in cluster)
    assert all(child.status() == "zombie" for child in psutil.wait_procs(children, 5)[1])
    assert json.loads(Path("map.summary.json").read_text())["status"] == "stopped"
    write_job('images = "ortho"', "tile_size = 32")
    assert mg.run("job.toml").map.tiles_reused >= 2
    assert_expected_map("map.tif")


def test_main_does_not_wait_for_a_long_task_on_a_signal():
    script = """
import time, mrhmm_geo as mg
from mrhmm_geo.cli import main
from mrhmm_geo.execution.executor import Executor

def sleep_forever(*_):
    print("running", flush=True)
    time.sleep(10_000)

mg.areas = lambda map, **_: list(Executor().map(sleep_forever, [1]))
main()
"""
    command = sys.executable, "-c", script, "areas", "map.tif"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            process.terminate()
            assert b"Stopped by SIGTERM" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 1


def test_classify_shows_a_bar_on_a_terminal(working_directory):
    controller_fd, terminal_fd = pty.openpty()
    line = "classify ortho --model model.npz -o map.tif --tile-size 256"
    output = b""
    terminal = {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*COMMAND, *line.split()],
        stdout=subprocess.PIPE,
        stderr=terminal_fd,
        env=os.environ | terminal,
    ) as process:
        os.close(terminal_fd)
        with suppress(OSError):  # Linux raises EIO once the terminal is closed
            while block := os.read(controller_fd, 4096):
                output += block
        assert f"{SHAPE[1]} x {SHAPE[0]} px".encode() in process.stdout.read()
    os.close(controller_fd)
    assert b"Classifying" in output
    assert b"9/9" in output
    assert b"\x1b[" in output


def test_run_works_in_a_read_only_install_without_a_home_directory(working_directory):
    # Files block the cache directories, because permissions do not apply to root.
    package = shutil.copytree(
        Path(mg.__file__).parent, "site/mrhmm_geo", ignore=shutil.ignore_patterns("__pycache__")
    )
    for module_path in Path(package).rglob("__init__.py"):
        (module_path.parent / "__pycache__").touch()
    write_job('images = "ortho"')
    environment = {"HOME": os.devnull, "PYTHONPATH": str(working_directory / "site")}
    process = subprocess.run([*COMMAND, "run", "job.toml"], env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    assert_expected_map("map.tif")
    assert Path("map.report.html").exists()
