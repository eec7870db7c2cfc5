import os
import signal

# Before any cloud client loads: dummy keys, a loopback endpoint, and no look for a metadata server.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    TF_CPP_MIN_LOG_LEVEL="2",
    NO_ALBUMENTATIONS_UPDATE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    CUDA_VISIBLE_DEVICES="",
    SHARDKIT_RETRY_SECONDS="3",
)

from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import shardkit  # noqa: E402
from helpers import lay, make_corpus, read, write  # noqa: E402

# A shell starts background jobs deaf to Ctrl-C, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest_plugins = ["servers"]
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """300 labelled crops, JPEG and PNG, grey and colour. Tests must leave it as it is."""
    return make_corpus(tmp_path_factory.mktemp("corpus"), 300)


@pytest.fixture(scope="session", params=["tfrecord", "webdataset"])
def written(request, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    shardkit.write(corpus.manifest, out, format=request.param, shard_size=70, quiet=True)
    return out


@pytest.fixture(scope="session")
def data(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("data")
    shardkit.write(corpus.manifest, out, shard_size=70, quiet=True)
    return shardkit.open(out)


@pytest.fixture(scope="session")
def parse(tmp_path_factory):
    """Saves a manifest's text or bytes, and reads it."""
    folder = tmp_path_factory.mktemp("lists")

    def parse(content, name="list.txt", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(folder / name, **options)

    return parse


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def real():
    folder = os.environ.get("SHARDKIT_REAL_DATA")
    if not folder or not os.path.isdir(folder):
        pytest.skip("SHARDKIT_REAL_DATA names no folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    tensorflow.config.set_logical_device_configuration(
        tensorflow.config.list_physical_devices("CPU")[0], [tensorflow.config.LogicalDeviceConfiguration()] * 2
    )
    return tensorflow


@pytest.fixture
def write_images(tmp_path, out):
    """Writes images under a list; by default one that has them all."""

    def write_images(images, text=None, name="m.txt", **options):
        lay(tmp_path, images | {name: text or "".join(f"{path}\tx\n" for path in images)})
        return write(tmp_path / name, out, **options)

    return write_images


@pytest.fixture
def dataset(corpus, tmp_path):
    """Writes one image under each of some labels."""

    def make(texts, name="out", **options):
        manifest = corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", label) for label in texts])
        write(manifest, tmp_path / name, root=corpus.root, shuffle=False, shard_size=4, **options)
        return tmp_path / name

    return make


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs a server of its own, the public data or a large write is slow, marked so or not."""
    for item in items:
        if {"slow_store", "real", "large"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
