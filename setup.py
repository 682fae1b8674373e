"""Package lists. Metadata and dependencies are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # The recipes live at the top of the checkout and are installed inside the package.
    packages=[*find_packages(include=["frism_jax*", "conversion*"]), "frism_jax.configs"],
    package_dir={"frism_jax.configs": "configs"},
    package_data={
        "frism_jax": ["py.typed", "__init__.pyi"],
        "frism_jax.configs": ["*.yaml", "eval/*.yaml"],
        "frism_jax.jobs.plan": ["*.json"],
        "frism_jax.report": ["*.jinja"],
    },
)
