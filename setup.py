from setuptools import find_packages, setup

# These top-level directories install under `rlmods.`, since users have an `envs/` of their own.
DIRECTORIES = ["envs", "objectives", "collectors"]

packages = find_packages(include=["rlmods", "rlmods.*"], exclude=[f"rlmods.{name}*" for name in DIRECTORIES])
mapped_packages = [f"rlmods.{package}" for package in find_packages(include=[f"{name}*" for name in DIRECTORIES])]

setup(packages=packages + mapped_packages, package_dir={f"rlmods.{name}": name for name in DIRECTORIES})
