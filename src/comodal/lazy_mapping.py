"""A mapping whose values are computed at their first use."""

from collections.abc import Callable, Iterable, Iterator, Mapping


class LazyMapping[V](Mapping[str, V]):
    """Maps each of `keys` to `load(key)`. It pickles as a plain dict, which loads every value.

    With `cache=False` a value is loaded at each access, so the mapping holds no memory.
    """

    def __init__(self, keys: Iterable[str], load: Callable[[str], V], *, cache: bool = True) -> None:
        self._keys = dict.fromkeys(keys)
        self._load = load
        self._cache = cache
        self._values: dict[str, V] = {}

    def __getitem__(self, key: str) -> V:
        if key in self._values:
            return self._values[key]
        if key not in self._keys:
            raise KeyError(key)
        value = self._load(key)
        if self._cache:
            self._values[key] = value
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> tuple[type, tuple[dict[str, V]]]:
        return dict, (dict(self),)
