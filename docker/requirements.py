"""Prints a package's requirements, one a line. Usage: requirements.py DIST_INFO_FOLDER EXTRA,EXTRA"""

import sys
from importlib.metadata import Distribution

from packaging.requirements import Requirement


def main(folder: str, wanted: str) -> None:
    package = Distribution.at(folder)
    extras = wanted.replace(",", " ").split()
    known = package.metadata.get_all("Provides-Extra", [])
    if unknown := [extra for extra in extras if extra not in known]:
        sys.exit(f"EXTRAS names {', '.join(unknown)}, but the extras are {', '.join(known)}.")
    for requirement in map(Requirement, package.requires or []):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            print(requirement)


if __name__ == "__main__":
    main(*sys.argv[1:])
