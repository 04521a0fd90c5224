"""A small stub that mypy reads instead of NumPy's.

NumPy's own stubs have dozens of overloads for each operator. For arrays of unspecified dtype mypy tries every
combination, so one formula can take minutes to check. Here an array is still a distinct type, and whatever is
computed from one is `Any`.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

type _Operator = Callable[[Any, Any], Any]

class ndarray[Shape = Any, DType = Any]:
    def __getattr__(self, name: str) -> Any: ...
    def __array__(self) -> Any: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, key: Any) -> Any: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def __eq__(self, other: object) -> Any: ...
    def __ne__(self, other: object) -> Any: ...
    def __neg__(self) -> Any: ...
    def __invert__(self) -> Any: ...
    def __abs__(self) -> Any: ...
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...
    __lt__: ClassVar[_Operator]
    __le__: ClassVar[_Operator]
    __gt__: ClassVar[_Operator]
    __ge__: ClassVar[_Operator]
    __add__: ClassVar[_Operator]
    __radd__: ClassVar[_Operator]
    __sub__: ClassVar[_Operator]
    __rsub__: ClassVar[_Operator]
    __mul__: ClassVar[_Operator]
    __rmul__: ClassVar[_Operator]
    __truediv__: ClassVar[_Operator]
    __rtruediv__: ClassVar[_Operator]
    __floordiv__: ClassVar[_Operator]
    __rfloordiv__: ClassVar[_Operator]
    __mod__: ClassVar[_Operator]
    __rmod__: ClassVar[_Operator]
    __pow__: ClassVar[_Operator]
    __rpow__: ClassVar[_Operator]
    __matmul__: ClassVar[_Operator]
    __rmatmul__: ClassVar[_Operator]
    __and__: ClassVar[_Operator]
    __rand__: ClassVar[_Operator]
    __or__: ClassVar[_Operator]
    __ror__: ClassVar[_Operator]
    __xor__: ClassVar[_Operator]
    __rxor__: ClassVar[_Operator]
    __lshift__: ClassVar[_Operator]
    __rlshift__: ClassVar[_Operator]
    __rshift__: ClassVar[_Operator]
    __rrshift__: ClassVar[_Operator]

def __getattr__(name: str) -> Any: ...
