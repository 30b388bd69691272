"""Fixtures and settings for all tests.

Each pytest-xdist worker imports this file and builds the session fixtures in a temporary directory
of its own. Servers bind a free port, so workers share nothing but Numba's kernel cache.
"""

import os
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# No test may find real credentials, or look for them at a cloud's metadata address.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)


@pytest.fixture
def local_client():
    """A Dask cluster inside this process, on loopback."""
    from distributed import Client

    with Client(
        processes=False,
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
    ) as client:
        yield client


@pytest.fixture
def ortho(tmp_path):
    """A directory with the six files of `mosaics`."""
    from mosaics import write_mosaic

    return write_mosaic(tmp_path / "ortho")


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """The model of `mosaics`, with its kernels compiled for other processes to load."""
    from mosaics import get_expected_map, get_mosaic_model

    get_expected_map()
    get_mosaic_model().save(path := tmp_path_factory.mktemp("model") / "model.npz")
    return path


@pytest.fixture
def short_descent(monkeypatch):
    """Train for 200 steps only, which suffices for the synthetic scenes."""
    from mrhmm_geo.training.dataset import TrainingSettings

    create_settings = TrainingSettings.from_options

    def create_short_settings(*arguments):
        return replace(create_settings(*arguments), step_count=200)

    monkeypatch.setattr(TrainingSettings, create_settings.__name__, create_short_settings)
