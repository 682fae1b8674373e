"""The tiny models that the recipes name."""

import pytest

from tests.helpers import stacks


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return stacks.build_models(tmp_path_factory.mktemp("forms"))
