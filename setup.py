"""Packaging for distrl. The exact versions that it is tested with are in constraints.txt."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# Later releases of IPython fail on import beside the typing-extensions that tf-agents pins.
NOTEBOOK = ["ipykernel", "ipython<8.22"]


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
    # Reverb has no wheels for Python 3.12 or later.
    python_requires=">=3.10,<3.12",
    packages=[*find_packages(include=["distrl", "distrl.*"]), "distrl.presets"],
    package_dir={"distrl.presets": "gin"},
    package_data={"distrl": ["py.typed"], "distrl.presets": ["*.gin"]},
    install_requires=[
        "absl-py>=1.4",
        "cloudpickle>=2.2.1",
        "cramjam>=2.7",
        "dm-reverb>=0.14,<0.15",
        "gin-config>=0.5,<0.6",
        "grpcio>=1.59,<2",
        # No extras: they bring pygame-ce, which overwrites the pygame that tf-agents pins.
        "gymnasium>=1.3,<2",
        "numpy>=1.23.5,<2",
        "protobuf>=4.21.6,<5",
        "psutil>=5.9.4",
        "pyyaml>=6",
        "rich>=13",
        # TensorBoard 2.15 imports pkg_resources, which newer releases drop.
        "setuptools<81",
        "tensorboard>=2.15,<2.16",
        # Reverb 0.14 installs beside later releases, then fails on import.
        "tensorflow>=2.15,<2.16",
        "tf-agents>=0.19,<0.20",
    ],
    extras_require={
        # OpenCV 4.12 and later need NumPy 2.
        "atari": ["ale-py>=0.11", "opencv-python-headless>=4.8,<4.12"],
        "box2d": ["box2d>=2.3.10"],
        "minigrid": ["minigrid>=3.0"],
        "mujoco": ["mujoco>=3.1", "imageio>=2.14"],
        "multiagent": ["lbforaging>=2.0", "mpe2>=1.0", "pettingzoo>=1.24.3"],
        "notebook": NOTEBOOK,
        "onnx": ["onnx>=1.15,<1.18", "onnxruntime>=1.17", "tf2onnx>=1.17"],
        "plot": ["matplotlib>=3.7"],
        "prometheus": ["prometheus-client>=0.20"],
        "video": ["imageio>=2.28", "imageio-ffmpeg>=0.4.9"],
        "dev": [
            "build",
            "hypothesis",
            "import-linter",
            *NOTEBOOK,
            "jupyter-client",
            "mypy",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "types-protobuf",
            "types-psutil",
            "types-pyyaml",
        ],
        "gpu": ["tensorflow[and-cuda]>=2.15.1,<2.16"],
    },
    entry_points={
        "console_scripts": [
            "distrl=distrl.cli.main:main",
            "distrl-replay=distrl.cli.roles:replay",
            "distrl-train=distrl.cli.roles:train",
            "distrl-collect=distrl.cli.roles:collect",
            "distrl-eval=distrl.cli.roles:evaluate",
            "distrl-service=distrl.cli.service:main",
        ],
    },
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
