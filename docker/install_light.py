"""Adds the light install to the Python that runs this, and changes none of its packages. For env.Dockerfile.

Usage: install_light.py EXTRA,EXTRA ENGINE
"""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

SOURCE, HOME = Path(__file__).resolve().parents[1], Path("/opt/distrl")
_PYTHON = f"{sys.executable} (Python {sys.version.split()[0]})"
_OTHER_PYTHON = "or name another Python of the image with --build-arg PYTHON=PATH"
# Debian has packages with versions such as 1.1build1, which pip refuses to read.
_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?")


def pins() -> str:
    """Returns constraints that keep every installed package at the version that Python imports."""
    names = {found.metadata["Name"] for found in metadata.distributions()} - {None, "distrl"}
    versions = {name: metadata.version(name) for name in names}
    return "".join(f"{name}=={version}\n" for name, version in versions.items() if _VERSION.fullmatch(version))


def install(extras: str) -> None:
    """Installs distrl with pip, and exits with advice if that would change a package."""
    if not importlib.util.find_spec("pip") and subprocess.call([sys.executable, "-m", "ensurepip"]):
        sys.exit(f"{_PYTHON} has neither pip nor ensurepip. Install pip in the base image, {_OTHER_PYTHON}.")
    # Nothing is replaced, so a Python that belongs to the system is safe too.
    settings = {"DISTRL_LIGHT": "1", "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    with tempfile.NamedTemporaryFile("w") as constraints:
        constraints.write(pins())
        constraints.flush()
        options = ["--no-cache-dir", "--no-warn-script-location", "--constraint", constraints.name]
        command = [sys.executable, "-m", "pip", "install", *options, f"{SOURCE}[{extras}]" if extras else str(SOURCE)]
        if subprocess.call(command, env=os.environ | settings):
            sys.exit(
                f"distrl could not be added to {_PYTHON}; pip's reason is above. The image's packages keep their "
                "versions, which pip calls constraints. If one is too old for distrl, upgrade it in the base image."
            )


def check_extras(extras: str) -> None:
    """Exits if an extra is unknown, since pip only warns of that."""
    known = metadata.metadata("distrl").get_all("Provides-Extra") or []
    unknown = [extra for extra in extras.split(",") if extra and extra not in known]
    if unknown:
        sys.exit(f"EXTRAS names {', '.join(unknown)}, but the extras are {', '.join(known)}.")


def link_commands() -> None:
    """Links distrl's commands into /opt/distrl/bin, since the Python's own folder of scripts may not be on PATH."""
    (HOME / "bin").mkdir(exist_ok=True)
    for script in Path(sysconfig.get_path("scripts")).glob("distrl*"):
        if not (HOME / "bin" / script.name).exists():
            (HOME / "bin" / script.name).symlink_to(script)


def keep_modules_of_workdir() -> None:
    """Puts the base image's WORKDIR on Python's path, since roles run in /work and must still find an env there."""
    if Path.cwd() != Path("/"):
        Path(sysconfig.get_path("purelib"), "distrl-workdir.pth").write_text(f"{Path.cwd()}\n")


def add_engine() -> None:
    """Builds the engine outside root's home, so that any user can run it."""
    settings = {"XDG_CACHE_HOME": str(HOME / "cache"), "UV_PYTHON_INSTALL_DIR": str(HOME / "python")}
    environment = os.environ | settings | {"UV_NO_CACHE": "1"}
    command = [str(HOME / "bin" / "distrl"), "engine"]
    if subprocess.call([*command, "install"], env=environment):
        sys.exit("The engine could not be added to the image; the reason is above.")
    python = subprocess.check_output([*command, "path"], env=environment, text=True).strip()
    (HOME / "engine").symlink_to(Path(python).parents[1])


def main(extras: str, engine: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - the image chooses the Python.
        sys.exit(f"distrl needs Python 3.10 or later, and this is {_PYTHON}. Change the base image, {_OTHER_PYTHON}.")
    if engine not in ("", "1"):
        sys.exit(f"ENGINE is {engine!r}. Set it to 1 to add the engine, or leave it empty.")
    extras = ",".join(extras.replace(",", " ").split())
    install(extras)
    check_extras(extras)
    link_commands()
    keep_modules_of_workdir()
    if engine:
        add_engine()


if __name__ == "__main__":
    main(*sys.argv[1:])
