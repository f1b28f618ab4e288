"""`distrl presets`."""

from distrl.cli import flags
from distrl.core.errors import ConfigError, did_you_mean


def command(usage: str, arguments: list[str]) -> int:
    values, names = flags.parse(usage, arguments, flags.config_flags, positional=True)
    from distrl.config.gin_files import PRESETS, preset_names

    if not (files := [*names, *values.gin_file]):
        if flags.bindings(values):
            raise ConfigError("Name the preset that these flags change, as in `distrl presets ppo --env=CartPole-v1`.")
        width = max(map(len, preset_names()))
        for name in preset_names():
            print(f"{name:<{width}}  {(PRESETS / name).read_text().splitlines()[0].removeprefix('# ')}")
        return 0
    known = [name.removesuffix(".gin") for name in preset_names()]
    for name in names:
        if (stem := name.removesuffix(".gin")) not in known:
            hint = did_you_mean(stem, known) or " `distrl presets` lists them."
            raise ConfigError(f"There is no preset {name!r}.{hint} A file of your own goes in --gin_file.")
    from distrl.config.gin_config import read_config
    from distrl.tools.full_config import full_text

    # A preset by its path, since a user's copy in this folder often has its name.
    files[: len(names)] = [PRESETS / f"{name.removesuffix('.gin')}.gin" for name in names]
    print(full_text(read_config(files, flags.bindings(values))), end="")
    return 0
