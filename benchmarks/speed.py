"""Megapixels per CPU-second on one large mosaic: ours, the peers, and reading alone."""

import argparse
from functools import partial
from pathlib import Path

import rasterio
from data import load_chips, read_corner, train_model, write_raster
from peers import PEERS
from timing import measure_call, measure_classify, read_blocks, select_median

from mrhmm_geo.tables import format_text_table

PEER_SIDES = 12288, 4096, 1024, 4096
"""The peers run on a corner of the mosaic, large enough to hide their start-up."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mosaic", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--only", choices=["ours", "peers"])
    parser.add_argument("--rounds", type=int, default=3)
    data, mosaic, work_directory, only, rounds = vars(parser.parse_args()).values()
    work_directory.mkdir(exist_ok=True)
    with rasterio.open(mosaic) as dataset:
        pixels = dataset.width * dataset.height
    runs = {"Reading alone": (pixels, partial(measure_call, read_blocks, mosaic))}
    if only != "peers":
        model, output = train_model(data, "dubai", work_directory), work_directory / "map.tif"
        measure_classify(
            write_raster(work_directory / "warm.tif", read_corner(mosaic, 1024)), model, output
        )
        for effort in "balanced", "fast":
            run = partial(measure_classify, mosaic, model, output, "--effort", effort)
            runs[f"mrhmm-geo, {effort}"] = pixels, run
    if only != "ours":
        training = load_chips(data / "dubai" / "train")
        for peer, side in zip(PEERS, PEER_SIDES, strict=True):
            if peer.is_installed():
                peer.train(training, work_directory)
                peer.load(
                    write_raster(work_directory / f"corner-{side}.tif", read_corner(mosaic, side))
                )
                runs[peer.name] = (
                    side**2,
                    partial(measure_call, peer.classify, work_directory / "peer.tif"),
                )
    # The runs are interleaved, so that a drift in machine speed affects all alike.
    results = [{name: run() for name, (_, run) in runs.items()} for _ in range(rounds)]
    costs = {
        name: (n, select_median(round_usages[name] for round_usages in results))
        for name, (n, _) in runs.items()
    }
    rows = [
        [
            name,
            f"{n / 1e6:.0f}",
            f"{usage.wall:.1f}",
            f"{usage.cpu:.1f}",
            f"{n / 1e6 / usage.cpu:.2f}",
        ]
        for name, (n, usage) in costs.items()
    ]
    print(format_text_table(["", "Mpx", "Wall s", "CPU s", "Mpx / CPU s"], rows))


if __name__ == "__main__":
    main()
