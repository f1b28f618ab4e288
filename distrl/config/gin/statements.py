"""Reads gin files into a flat list of statements that know where they came from, and finds what they refer to."""

import ast
import dataclasses
import json
import re
import tokenize
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gin import config_parser

from distrl.core.errors import ConfigError, did_you_mean
from distrl.system.files import local_path

FORMAT = 1
HEADER = f"# distrl config, format {FORMAT}\n"
MAX_BYTES = 1 << 20
MAX_INCLUDE_DEPTH = 16
MAX_FILES = 256

ROOTS = ("Experiment", "Runtime", "Policies")  # Everything that a run uses is reached from these.
# The fields of `Experiment` that only the roles with the env need, and what the others have in their place.
WITHOUT_ENV: dict[str, Any] = {"env": "elsewhere", "env_arguments": None, "wrappers": (), "eval_callback": None}
WITHOUT_ENV |= dict.fromkeys(("eval_env", "eval_env_arguments", "best_eval_env"))
ENV_KEYS = tuple(f"Experiment.{field}" for field in WITHOUT_ENV)
ENV_SOURCE_KEYS = ("Experiment.env", "Experiment.env_arguments", "Experiment.wrappers")  # They make the training env.

_PACKAGE = Path(__file__).resolve().parents[2]
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "gin"


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name`, or `@name()` if it is `called`."""

    name: str  # With its scope.
    called: bool

    @property
    def owner(self) -> str:
        """The name without its scope and its module."""
        return short_name(self.selector)

    @property
    def scope(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def selector(self) -> str:
        """The name without its scope."""
        return self.name.rpartition("/")[2]

    @property
    def __name__(self) -> str:  # So that `as_text` gives the same for a reference as for what it refers to.
        return self.owner

    def __repr__(self) -> str:
        return f"@{self.name}{'()' if self.called else ''}"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`: a macro of the config, or a constant of a module."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"

    @property
    def __name__(self) -> str:
        return short_name(self.name)


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/owner.parameter = value`. Without a parameter, it defines a macro."""

    scope: str
    owner: str
    parameter: str
    value: Any
    origin: str  # The file and line, for messages.

    @property
    def key(self) -> str:
        name = f"{self.owner}.{self.parameter}" if self.parameter else self.owner
        return f"{self.scope}/{name}" if self.scope else name


@dataclasses.dataclass(frozen=True)
class Import:
    """`import module`."""

    module: str
    origin: str
    is_for_learner: bool = False  # The launcher has seen that it defines something which the learner needs.


Statement = Binding | Import


def short_name(name: str) -> str:
    """Returns a configurable's name without its module."""
    return name.rpartition(".")[2]


def bindings_in(statements: Iterable[Statement]) -> list[Binding]:
    """Returns the statements that are not imports."""
    return [statement for statement in statements if isinstance(statement, Binding)]


def references_in(bindings: Iterable[Binding]) -> list[Reference]:
    """Returns the references in the values of `bindings`, at any depth."""
    return values_in([binding.value for binding in bindings], Reference)


def is_literal(value: Any) -> bool:
    """Returns whether gin can read a value's `repr`."""
    if type(value) is dict:
        return is_literal(list(value.items()))
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and abs(value) < float("inf"))


def preset_names() -> list[str]:
    """Returns the names of the gin files that come with distrl."""
    return sorted(path.name for path in PRESETS.glob("*.gin"))


def read_statements(files: Sequence[str | Path], bindings: Sequence[str]) -> list[Statement]:
    """Returns the statements of gin files, with their includes, and then of single bindings. It imports nothing."""
    reader = _Reader()
    statements = [statement for name in files for statement in reader.file(str(name), Path(), (), "--gin_file")]
    for text in bindings:
        statements += reader.text(text.strip(), f"binding {text.strip()!r}", Path(), (), numbered=False)
    return statements


class _Values(config_parser.ParserDelegate):
    """Has gin's parser leave references and macros unresolved."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Reader:
    """Follows includes, within the limits on a config's size. A `chain` holds the files that led to the present one."""

    def __init__(self) -> None:
        self._files = 0
        self._bytes = 0

    def file(self, name: str, beside: Path, chain: tuple[Path, ...], origin: str) -> Iterator[Statement]:
        """Yields the statements of a file, which is looked for `beside` its includer first."""
        path = _find(name, beside, chain, origin)
        if path.resolve() in chain:
            cycle = " -> ".join(link.name for link in (*chain[chain.index(path.resolve()) :], path))
            raise ConfigError(f"{origin}: these files include each other: {cycle}. Remove one of the includes.")
        self._files += 1
        if len(chain) > MAX_INCLUDE_DEPTH or self._files > MAX_FILES:
            raise ConfigError(f"{origin}: includes may go {MAX_INCLUDE_DEPTH} deep and name {MAX_FILES} files at most.")
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{origin}: cannot read {path}: {error.strerror}.") from None
        self._bytes += len(data)
        if self._bytes > MAX_BYTES:
            raise ConfigError(
                f"{path}: a config may hold {MAX_BYTES >> 20} MiB at most. Keep data in files of its own."
            )
        text = _decode(data, path)
        statements = list(self.text(text, str(path), path.parent, (*chain, path.resolve()), numbered=True))
        yield from statements
        if text.startswith(HEADER):
            yield from _first_release_defaults(statements)

    def text(self, text: str, name: str, beside: Path, chain: tuple[Path, ...], numbered: bool) -> Iterator[Statement]:
        """Yields the statements of gin text. Their origin is `name`, with a line number if `numbered`."""

        def where(line: int) -> str:
            return f"{name}, line {line}" if numbered else name

        text = re.sub(r"\r\n?", "\n", text)
        if (match := re.match(r"# distrl config, format (\d+)", text)) and int(match[1]) > FORMAT:
            raise ConfigError(f"{name} has format {match[1]}, from a newer distrl. Upgrade distrl to read it.")
        try:
            parsed = list(config_parser.ConfigParser(text + "\n", _Values()))
        except SyntaxError as error:
            line = error.lineno or 1
            raise ConfigError(f"{where(line)}: {_explain(text, line, error.msg)}") from None
        except (tokenize.TokenError, RecursionError, TypeError, ValueError) as error:
            problem = "a bracket or a quote is never closed" if isinstance(error, tokenize.TokenError) else "bad value"
            raise ConfigError(f"{where(_first_unparsed_line(text))}: {problem}.") from None
        for statement in parsed:
            origin = where(statement.location.line_num)
            if isinstance(statement, config_parser.IncludeStatement):
                yield from self.file(statement.filename, beside, chain, origin)
            elif isinstance(statement, config_parser.ImportStatement):
                if statement.module.startswith("__gin__"):
                    raise ConfigError(f"{origin}: dynamic registration is not supported. Use @gin.configurable.")
                yield Import(statement.module, origin)
            elif isinstance(statement, config_parser.BindingStatement):
                yield Binding(statement.scope, statement.selector, statement.arg_name, statement.value, origin)


def _first_release_defaults(statements: Sequence[Statement]) -> Iterator[Binding]:
    """Yields what a `config.gin` of the first release leaves unsaid: its PPO did not normalise observations.

    A stored config differs from one that a person wrote in that it spells out every default that there was.
    """
    bindings = {binding.key: binding for binding in bindings_in(statements)}
    if not bindings.keys() >= {"Experiment.max_loss_patience", "Runtime.final_eval_timeout"}:
        return
    for binding in bindings.values():
        if (binding.owner, binding.parameter) == ("PPO", "max_policy_lag"):
            missing = dataclasses.replace(binding, parameter="normalize_observations", value="off")
            if missing.key not in bindings:
                yield missing


def _find(name: str, beside: Path, chain: tuple[Path, ...], origin: str) -> Path:
    """Returns the file that a name means: beside its includer, in the working folder, or among the presets."""
    wanted = local_path(name, origin)
    for path in (beside / wanted, wanted, PRESETS / wanted, PRESETS / f"{name}.gin"):
        # A user's own ppo.gin that includes 'ppo.gin' means the preset.
        is_includer = bool(chain) and path.resolve() == chain[-1]
        shadows_preset = is_includer and path.parent != PRESETS and (PRESETS / path.name).exists()
        if path.exists() and not path.is_dir() and not shadows_preset:
            return path
    nearby = [str(wanted.parent / path.name) for path in (beside / wanted).parent.glob("*.gin")]
    hint = did_you_mean(name, [*preset_names(), *nearby]) or " `distrl presets` lists the presets."
    raise ConfigError(f"{origin}: {name!r} is neither a file nor a preset.{hint}")


def _first_unparsed_line(text: str) -> int:
    """Returns the number of the line that gin fails on, for errors that do not say."""
    line = 0
    try:
        parser = config_parser.ConfigParser(text + "\n", _Values())
        while True:
            line = parser.current_token.start[0]
            next(parser)
    except Exception:
        rest = text.split("\n")[line - 1 :]
        return line + next((index for index, row in enumerate(rest) if _without_comment(row).strip()), 0)


def _decode(data: bytes, path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    # An older Windows encoding does no harm as long as it only shows in comments.
    for number, line in enumerate(text.splitlines(), 1):
        if "\ufffd" in _without_comment(line):
            raise ConfigError(f"{path}, line {number}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8.")
    # Joined files carry marks in the middle, and DOS editors end a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def _without_comment(line: str) -> str:
    return re.sub(r"""('[^']*'|"[^"]*")|#.*""", r"\1", line)


def _explain(text: str, number: int, message: str) -> str:
    """Returns what is wrong with a line that gin could not parse, with the right spelling if that is obvious."""
    line = _without_comment([*text.split("\n"), ""][number - 1]).strip()
    plain = unicodedata.normalize("NFKC", line).translate(str.maketrans("‘’‚“”„−–", "'''\"\"\"--", "\u200b"))  # noqa: RUF001
    if plain != line:
        return f"curly quotes and other special characters are not gin. Write: {plain}"
    key, equals, value = (part.strip() for part in line.partition("="))
    if not equals and (match := re.fullmatch(r"include\s+([^'\"]+)", key)):
        return f"a file name needs quotes. Write: include {match[1]!r}"
    if not equals and (match := re.fullmatch(r"([\w./]+)\s*[: ]\s*(\S.*)", key)):
        return f"a binding needs an equals sign. Write: {match[1]} = {match[2]}"
    words = {"true": "True", "false": "False", "none": "None", "null": "None", "yes": "True", "no": "False"}
    if value.lower() in words:
        return f"gin spells it {words[value.lower()]}. Write: {key} = {words[value.lower()]}"
    if re.fullmatch(r"[A-Za-z_][\w.:/-]*", value):
        if key.endswith(".algorithm"):
            return f"{value} is not a value as it stands. Write: {key} = @{value.upper()}()"
        return f'{value} needs quotes. Write: {key} = {value!r}, or in a shell, "{key} = {value!r}"'
    if re.fullmatch(r"-?\d[\d,. ]*[kKM%]?;?", value):
        return f"cannot read {value!r} as a number. Write it like 100000, 100_000, 1e5 or 0.5."
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if equals:
            return f"cannot read {value!r}. Gin takes numbers, 'strings', True, False, None, lists and @references."
    return f"cannot read {line!r}: {message.splitlines()[0]}"


def used_by(keys: Sequence[str], statements: Sequence[Statement], helpers: Iterable[str] = ()) -> list[Statement]:
    """Returns the imports, the bindings of `keys` and of `helpers`, and those of everything that they refer to."""
    owners = set(map(short_name, helpers))
    scopes = {""}
    wanted = set(keys)

    def is_used(binding: Binding) -> bool:
        is_referred_to = short_name(binding.owner) in owners and set(binding.scope.split("/")) <= scopes
        return binding.key in wanted or is_referred_to

    kept: list[Statement] = []
    while True:
        more = [statement for statement in statements if isinstance(statement, Import) or is_used(statement)]
        if len(more) == len(kept):
            return kept
        kept = more
        values = [binding.value for binding in bindings_in(kept)]
        wanted.update(macro.name for macro in values_in(values, Macro))
        for reference in values_in(values, Reference):
            owners.add(reference.owner)
            scopes.update(reference.scope.split("/"))


def helpers_in(statements: Sequence[Statement]) -> set[str]:
    """Returns the configurables that are bound and never referred to. An env or a network may call them."""
    bindings = bindings_in(statements)
    referred = {reference.owner for reference in references_in(bindings)}.union(ROOTS)
    return {binding.owner for binding in bindings if binding.parameter and short_name(binding.owner) not in referred}


def values_in(value: Any, kind: type) -> list[Any]:
    """Returns the parts of a value that are of a `kind`, at any depth."""
    found: list[Any] = []
    map_values(lambda part: found.append(part) if isinstance(part, kind) else None, value)
    return found


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to each part of a value's dicts, lists and tuples, keys included."""
    if isinstance(value, dict):
        return {map_values(function, key): map_values(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_values(function, part) for part in value)
    return function(value)


def names_in(statements: Sequence[Statement]) -> set[str]:
    """Returns the configurables that are bound or referred to, without scopes, and the constants, with their %."""
    bindings = bindings_in(statements)
    values = [binding.value for binding in bindings]
    macros = {binding.key for binding in bindings if not binding.parameter}
    return (
        {binding.owner for binding in bindings if binding.parameter}
        | {reference.selector for reference in references_in(bindings)}
        | {repr(macro) for macro in values_in(values, Macro) if macro.name not in macros}
    )
