import functools
import os

# Set before JAX is imported, and inherited by subprocesses: no test may look for a TPU's metadata server.
os.environ["JAX_PLATFORMS"] = os.environ.get("FRISM_TEST_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

import jax
import pytest

from tests import families, guided, tiny


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["FRISM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that the processes end together."""
    items.sort(key=lambda item: not item.get_closest_marker("real"))


@pytest.fixture(scope="module")
def optimised():
    """For real models, and for tests of rounding that the compiler could change. The others mostly compile."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
    jax.clear_caches()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def more(tmp_path_factory, models):
    return tiny.build_more(tmp_path_factory.mktemp("more"), models)


@pytest.fixture(scope="session")
def vlms(tmp_path_factory):
    """From a family's name to the folder of its tiny VLM."""
    return functools.cache(lambda family: families.BUILDERS[family](tmp_path_factory.mktemp("vlm")))


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """From "clip" or "siglip" to the folder of a tiny model with both towers."""
    return functools.cache(lambda kind: guided.build_encoders(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def original(vlms, tmp_path_factory):
    return families.original_internvl(vlms("internvl"), tmp_path_factory.mktemp("original") / "model")


@pytest.fixture(scope="session")
def keys(models):
    """Recipe keys of a quick merge of the tiny models."""
    return {
        **models._asdict(),
        "data": "builtin",
        "examples": 30,
        "steps": 6,
        "batch_size": 4,
        "max_new_tokens": 8,
        "split_images": False,
    }


@pytest.fixture(scope="session")
def merged(tmp_path_factory, keys):
    """The folder and result of one FRISM merge of the tiny models."""
    import frism_jax

    out = tmp_path_factory.mktemp("merged") / "out"
    return out, frism_jax.merge(out=out, **keys)
