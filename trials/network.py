"""Workers on hosts of their own, with no shared disk, a real S3 server and links that are cut.

As root, with iproute2 and SeaweedFS's `weed` on the PATH:

    trials/isolated.sh python trials/network.py IMAGE_DIRECTORY MODEL.npz
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import rasterio
import s3fs
from distributed import Client

HUB = "10.77.0.1"
SCHEDULER = f"tcp://{HUB}:8786"
COMMAND = sys.executable, "-m", "mrhmm_geo"
DASK = sys.executable, "-m", "dask"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "trial",
    "AWS_SECRET_ACCESS_KEY": "trial",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://{HUB}:8333",
    "AWS_NO_SIGN_REQUEST": "YES",
    "no_proxy": HUB,
}
LARGE_SIDE = 12_288
"""The side in pixels of an image whose confidence raster has several parts."""
CLIENT_DISK_BYTES = 1 << 20
IDENTITIES = [
    {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    {
        "name": "trial",
        "credentials": [{"accessKey": "trial", "secretKey": "trial"}],
        "actions": ["Admin", "Read", "List", "Write"],
    },
]


def run_ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


def start_process(name: str, *command: object) -> subprocess.Popen:
    with Path(f"{name}.log").open("a") as log:
        return subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)


def build_network() -> None:
    run_ip("link add hub type bridge")
    run_ip(f"address add {HUB}/24 dev hub")
    run_ip("link set hub up")
    for number in 1, 2:
        run_ip(f"netns add host{number}")
        run_ip(f"link add cable{number} type veth peer name eth0 netns host{number}")
        run_ip(f"link set cable{number} master hub up")
        run_ip(f"-n host{number} address add 10.77.0.1{number}/24 dev eth0")
        run_ip(f"-n host{number} link set eth0 up")
        run_ip(f"-n host{number} link set lo up")


def start_s3(images: Path) -> s3fs.S3FileSystem:
    Path("s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    Path("s3").mkdir()
    options = f"-ip={HUB} -dir=s3 -s3 -s3.config=s3.json -volume.max=50 -master.telemetry=false"
    sockets = "-filer.localSocket=/run/filer.sock -s3.localSocket=/run/s3.sock"
    # SeaweedFS puts Unix sockets in /tmp, where they would collide with those of another instance.
    shutil.copy(shutil.which("weed") or "weed", "weed")
    script = (
        "mkdir /run/trial && mount --bind . /run/trial && cd /run/trial && "
        "mount -t tmpfs none /tmp && "
        f"exec ./weed server -master.volumeSizeLimitMB=256 {options} {sockets}"
    )
    start_process("s3", "unshare", "--mount", "sh", "-c", script)
    for _ in range(120):
        with socket.socket() as probe:
            if not probe.connect_ex((HUB, 8333)):
                break
        time.sleep(1)
    storage = s3fs.S3FileSystem(use_listings_cache=False)
    for bucket in "public", "private":
        storage.mkdir(bucket)
    for file in images.iterdir():
        storage.put_file(str(file), f"public/ortho/{file.name}")
    return storage


@contextmanager
def start_cluster(hidden: list[Path]) -> Iterator[list[subprocess.Popen]]:
    """Yield a scheduler and two workers, for which the `hidden` directories are empty."""
    quiet = "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    processes = [start_process("scheduler", *DASK, "scheduler", "--host", HUB, *quiet)]
    mounts = "".join(f"mount -t tmpfs none '{directory}' && " for directory in hidden)
    for number in 1, 2:
        run_ip(f"link set cable{number} master hub")
        host = (
            "ip",
            "netns",
            "exec",
            f"host{number}",
            "sh",
            "-c",
            f'cd / && {mounts} exec "$@"',
            "-",
        )
        worker = *DASK, "worker", SCHEDULER, "--no-nanny", "--nthreads", 1, *quiet
        processes.append(start_process(f"worker{number}", *host, *worker))
    try:
        with Client(SCHEDULER) as client:
            client.wait_for_workers(2, timeout=120)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_scenario(
    title: str,
    line: str,
    fault: Callable[[], object] | None = None,
    status: int = 0,
    trigger: str = ": 0 of ",
    delay: float = 1,
) -> None:
    """Run a command on the cluster. `fault` is injected `delay` seconds after it logs `trigger`."""
    print(f"\n{title}", flush=True)
    command = *COMMAND, *line.split(), "--scheduler", SCHEDULER
    if "--tile-size" not in line:
        command += "--tile-size", "256"
    is_client_writing = False
    started = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        for message in map(bytes.decode, process.stderr or ()):
            print("   ", message, end="", flush=True)
            is_client_writing |= "The client staged" in message or "The client runs" in message
            if fault and trigger in message:
                time.sleep(delay)
                fault()
                fault = None
    print(f"    Status {process.returncode} after {time.monotonic() - started:.0f} s")
    assert process.returncode == status and fault is None
    assert is_client_writing == ("--work-dir" in line)


def write_large_image(images: Path, path: str) -> None:
    """Repeat the first file in `images` to a square of `LARGE_SIDE` pixels."""
    with rasterio.open(min(images.iterdir())) as dataset:
        pixels, profile = dataset.read(), dataset.profile
    padding = [(0, 0), *((0, max(LARGE_SIDE - side, 0)) for side in pixels.shape[1:])]
    pixels = np.pad(pixels, padding, "wrap")
    profile.update(height=pixels.shape[1], width=pixels.shape[2])
    with rasterio.open(path, "w", **profile) as dataset:
        dataset.write(pixels)


def check_large_map(storage: s3fs.S3FileSystem, images: Path, hidden: list[Path]) -> None:
    """Write a map that exceeds the client's disk, and kill a worker during the write."""
    write_large_image(images, "large.tif")
    storage.put_file("large.tif", "public/large.tif")
    line = "classify s3://public/large.tif --model model.npz --tile-size 2048"
    line += " -o {0}/large-map.tif --confidence {0}/large-confidence.tif"
    subprocess.run([*COMMAND, *line.format(".").split()], check=True)
    Path("disk").mkdir()
    size_option = f"size={CLIENT_DISK_BYTES}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", size_option, "none", "disk"], check=True)
    with (
        start_cluster(hidden) as (_, worker, _),
        mock.patch.dict(os.environ, TMPDIR=str(Path("disk").resolve())),
    ):
        run_scenario(
            "A worker is killed while it writes a map that exceeds the client's disk",
            line.format("s3://private"),
            worker.kill,
            trigger="Writing the confidence: 0 of",
            delay=0.1,
        )
    for name in "large-map.tif", "large-confidence.tif":
        content = storage.cat_file(f"private/{name}")
        assert len(content) > CLIENT_DISK_BYTES
        assert content == Path(name).read_bytes()
        print(f"    The {len(content):,} bytes of {name} equal those of a local run.")
    assert not storage.list_multipart_uploads("private")
    assert not storage.find("private/large-map.tif.work")


def main(images: Path, model: Path) -> None:
    if "TRIAL_IS_ISOLATED" not in os.environ:
        sys.exit("Start this through trials/isolated.sh.")
    os.environ.update(ENVIRONMENT)
    os.chdir(directory := tempfile.mkdtemp(prefix="network-trial-"))
    print(f"Logs are in {directory}.")
    Path("model.npz").write_bytes(model.read_bytes())
    Path("ortho").symlink_to(images)
    build_network()
    storage, hidden = start_s3(images), [images, Path(directory)]
    subprocess.run([*COMMAND, "classify", images, "--model", model, "-o", "local.tif"], check=True)

    def format_classify(source: str, name: str) -> str:
        return f"classify {source} --model model.npz -o s3://private/{name}.tif"

    def compare_maps(name: str) -> None:
        storage.get_file(f"private/{name}.tif", f"{name}.tif")
        with rasterio.open(f"{name}.tif") as actual, rasterio.open("local.tif") as expected:
            assert np.array_equal(actual.read(), expected.read())
        print("    The map equals that of a local run.")

    def cut_link() -> None:
        run_ip("link set cable2 nomaster")  # packets vanish, and neither end is told

    check_large_map(storage, images, hidden)
    public, store = "s3://public/ortho", "s3://private/store.zarr"
    with start_cluster(hidden):
        run_scenario(
            "Files that the workers cannot see", format_classify("ortho", "unseen"), status=2
        )
        run_scenario("From a public bucket into a private one", format_classify(public, "plain"))
        compare_maps("plain")
        line = format_classify(public, "relayed") + " --work-dir work"
        run_scenario("A work directory that the workers cannot see", line)
        compare_maps("relayed")
        run_scenario("A link is cut", format_classify(public, "cut"), cut_link)
        compare_maps("cut")
    with start_cluster(hidden):
        run_scenario("A link is cut under featurize", f"featurize {public} -o {store}", cut_link)
    with start_cluster(hidden) as (_, worker, _):
        run_scenario(
            "A worker freezes", format_classify(store, "frozen"), lambda: freeze_process(worker)
        )
        compare_maps("frozen")
    line = format_classify(public, "resumed")
    with start_cluster(hidden) as (scheduler, *_):
        run_scenario(
            "The scheduler freezes",
            f"{line} --timeout 20",
            lambda: freeze_process(scheduler),
            status=1,
        )
    with start_cluster(hidden):
        run_scenario("The next run, on a new cluster", line)
        compare_maps("resumed")


def freeze_process(process: subprocess.Popen) -> None:
    process.send_signal(signal.SIGSTOP)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
