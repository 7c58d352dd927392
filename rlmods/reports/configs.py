"""Compares the configs of runs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

type FlatConfig = Mapping[str, str]
"""The text of each option's value, by dotted name."""

_PLACEHOLDER = re.compile(r'<[\w.]+>|\[.*"<[\w.]+>".*\]', re.DOTALL)
"""How a config stores a Python object or a secret, such as `<list>` or `<hidden>`, or a list with one."""
_CHECKSUM_SUFFIX = " (content)"
_BOOKKEEPING_OPTIONS = frozenset(
    {"logger", "progress", "log_samples_every", "resume", "save_every", "save_minutes", "keep_checkpoints"}
)
_MAX_LABEL_OPTIONS = 3
_MAX_LABEL_VALUE_LENGTH = 32


@dataclass
class ConfigComparison:
    """Options by name. Those in `different` have one value per run, and the others a single value."""

    different: dict[str, list[str]] = field(default_factory=dict)
    unknown: dict[str, list[str]] = field(default_factory=dict)
    """The options for which the saved values cannot show whether the runs differ."""
    same: dict[str, list[str]] = field(default_factory=dict)

    def format_label(self, run_index: int) -> str:
        """Return the values of a run for a few options that differ."""
        labels = [f"{name}={_shorten(self.different[name][run_index])}" for name in self._label_names]
        return ", ".join(labels + ["…"] * (len(self.different) > _MAX_LABEL_OPTIONS))

    @cached_property
    def _label_names(self) -> list[str]:
        """Prefer the options that affect training, and each that separates runs which the earlier ones do not."""
        names = sorted(self.different, key=_BOOKKEEPING_OPTIONS.__contains__)
        separating_names: list[str] = []
        for name in names:
            if self._count_labels([*separating_names, name]) > self._count_labels(separating_names):
                separating_names.append(name)
        return list(dict.fromkeys([*separating_names, *names]))[:_MAX_LABEL_OPTIONS]

    def _count_labels(self, names: Sequence[str]) -> int:
        return len(set(zip(*(self.different[name] for name in names), strict=True)))


def flatten_config(config: Mapping[str, object], data_checksums: Mapping[str, str]) -> FlatConfig:
    """Return the options of `config`, and each of `data_checksums` as a further option."""
    checksums = {name + _CHECKSUM_SUFFIX: checksum for name, checksum in data_checksums.items()}
    return dict(_flatten_section(config, "")) | checksums


def compare_configs(configs: Sequence[FlatConfig]) -> ConfigComparison:
    comparison = ConfigComparison()
    for name in dict.fromkeys(name for config in configs for name in config if name != "output_dir"):
        # A run without a checksum does not differ from one that has it. An option of another recipe is unset.
        is_checksum = name.endswith(_CHECKSUM_SUFFIX)
        values = [config.get(name, "" if is_checksum else "null") for config in configs]
        has_checksums = all(name + _CHECKSUM_SUFFIX in config for config in configs)
        is_placeholder = _PLACEHOLDER.fullmatch(values[0]) and not has_checksums
        if len(set(filter(None, values) if is_checksum else values)) > 1:
            comparison.different[name] = values
        elif len(configs) > 1 and (is_placeholder or (is_checksum and not all(values))):
            comparison.unknown[name] = [max(values)]
        else:
            comparison.same[name] = values[:1]
    return comparison


def _flatten_section(section: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten_section(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value, default=str)


def _shorten(value: str) -> str:
    """Keep the end of a long value, which is where paths and model names differ."""
    return value if len(value) <= _MAX_LABEL_VALUE_LENGTH else "…" + value[-_MAX_LABEL_VALUE_LENGTH:]
