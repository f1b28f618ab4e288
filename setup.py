"""Packaging for distrl. The exact versions that it is tested with are in constraints.txt."""

import os
import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# Where Reverb has wheels, the install is whole. Elsewhere, or if DISTRL_LIGHT is set while pip builds, it is light.
WHOLE = 'python_version < "3.12" and sys_platform == "linux" and platform_machine == "x86_64"'
NOT_WHOLE = 'python_version >= "3.12" or sys_platform != "linux" or platform_machine != "x86_64"'
IS_LIGHT = os.environ.get("DISTRL_LIGHT", "0") not in ("", "0")


def if_whole(*requirements: str) -> list[str]:
    return [] if IS_LIGHT else [f"{requirement}; {WHOLE}" for requirement in requirements]


def if_light(*requirements: str) -> list[str]:
    return [requirement if IS_LIGHT else f"{requirement}; {NOT_WHOLE}" for requirement in requirements]


# Later releases of IPython fail on import beside the typing-extensions that tf-agents pins.
NOTEBOOK = ["ipykernel>=6.5.1", *if_whole("ipython>=8,<8.22")]
# Gymnasium's envs draw with it. A whole install has the pygame that tf-agents pins.
PYGAME = if_light("pygame-ce>=2.5.2")
# Optuna's tables fail on the last SQLAlchemy 2 that the typing-extensions of tf-agents allows.
SQL = ["alembic>=1.11", "sqlalchemy>=1.4.2", *if_whole("sqlalchemy<2")]


def read_version() -> str:
    """Reads the version as text, because an isolated build can't import the package."""
    source = (ROOT / "distrl" / "__init__.py").read_text(encoding="utf-8")
    return re.findall(r'^__version__ = "(.+)"$', source, flags=re.MULTILINE)[0]


setup(
    name="distrl",
    version=read_version(),
    description="Distributed reinforcement learning over a Reverb replay server",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[*find_packages(include=["distrl", "distrl.*"]), "distrl.presets"],
    package_dir={"distrl.presets": "gin"},
    package_data={
        "distrl": ["py.typed"],
        "distrl.clients": ["*.proto"],
        "distrl.engine": ["pins.txt"],
        "distrl.presets": ["*.gin"],
    },
    install_requires=[
        "absl-py>=1.4",
        "cloudpickle>=2.2.1",
        "cramjam>=2.7",
        "cryptography>=41",
        # The config reader uses gin's internals.
        "gin-config>=0.5,<0.6",
        "google-crc32c>=1.5",
        "grpcio>=1.59",
        # No extras: they bring pygame-ce, which overwrites the pygame that tf-agents pins.
        "gymnasium>=1.3",
        "numpy>=1.24",
        "protobuf>=4.22",
        'protobuf>=5.27; python_version >= "3.14"',  # Earlier releases install there, then fail on import.
        "psutil>=6",
        "pyyaml>=6",
        "rich>=13",
        *if_light("uv>=0.8"),
        *if_whole(
            "dm-reverb>=0.14,<0.15",
            "pyarrow>=15",
            # TensorBoard 2.15 imports pkg_resources, which newer releases drop.
            "setuptools>=64,<81",
            # Reverb 0.14 installs beside later releases, then fails on import.
            "tensorflow>=2.15,<2.16",
            "tf-agents>=0.19,<0.20",
        ),
    ],
    extras_require={
        # OpenCV 4.12 and later need NumPy 2.
        "atari": ["ale-py>=0.11", "opencv-python-headless>=4.8", *if_whole("opencv-python-headless<4.12")],
        # box2d has no build for Python 3.14. There, as in gymnasium's own extra, box2d-py is compiled with swig.
        "box2d": ['box2d>=2.3.10; python_version < "3.14"', 'box2d-py>=2.3.8; python_version >= "3.14"', *PYGAME],
        "envpool": ['envpool>=1.2.5; python_version >= "3.11"'],
        # Later releases need NumPy 2. On a light install, a learner on torch reads the dataset outside the engine.
        "minari": [*if_whole("minari>=0.5.3,<0.5.4"), *if_light("minari[hdf5]>=0.5.3", "pillow>=8.3.2")],
        # Earlier releases of minigrid and mpe2 need a later pygame than tf-agents pins.
        "minigrid": ["minigrid>=3.1"],
        # MLflow's default store is an SQLite file, and mlflow-skinny leaves out what opens it.
        "mlflow": ["mlflow-skinny>=3.5.1", *SQL],
        "mujoco": ["mujoco>=3.1", "imageio>=2.28"],
        # mpe2 allows PettingZoo 1.24.3, then fails on import.
        "multiagent": ["lbforaging>=2.0", "mpe2>=1.1", "pettingzoo>=1.24.4"],
        "notebook": NOTEBOOK,
        # torch writes ONNX with onnxscript. A light install's engine has tf2onnx.
        "onnx": [
            "onnxruntime>=1.17",
            *if_whole("onnx>=1.15,<1.18", "tf2onnx>=1.17"),
            *if_light("onnx>=1.17", "onnxscript>=0.2"),
        ],
        "plot": ["matplotlib>=3.7"],
        "prometheus": ["prometheus-client>=0.20"],
        # Its Fetch envs cannot be built on MuJoCo 4.
        "robotics": ["gymnasium-robotics>=1.4.2", "mujoco>=3.3,<3.4"],
        "sweep": ["matplotlib>=3.7", "optuna>=5.1", *SQL],
        # It would nearly double the size of a light install.
        "tables": ["pyarrow>=15"],
        # On Python 3.10 and 3.11 it needs DISTRL_LIGHT, since tf-agents pins a typing-extensions that torch refuses.
        "torch": ["torch>=2.6"],
        "video": ["imageio>=2.28", "imageio-ffmpeg>=0.4.9", "pillow>=8.3.2", *PYGAME],
        "wandb": ["wandb>=0.19.11"],
        "dev": [
            "build",
            "hypothesis",
            "grimp",
            "import-linter",
            *NOTEBOOK,
            "jupyter-client",
            "mypy",
            "pandas",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "types-protobuf",
            "types-psutil",
            "types-pyyaml",
        ],
        "gpu": if_whole("tensorflow[and-cuda]>=2.15.1,<2.16"),
    },
    entry_points={
        "console_scripts": [
            "distrl=distrl.cli.main:main",
            "distrl-replay=distrl.cli.roles:replay",
            "distrl-train=distrl.cli.roles:train",
            "distrl-collect=distrl.cli.roles:collect",
            "distrl-eval=distrl.cli.roles:evaluate",
            "distrl-env=distrl.cli.roles:env",
            "distrl-service=distrl.launch.compose.service:main",
        ],
    },
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Programming Language :: Python :: 3.14",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
