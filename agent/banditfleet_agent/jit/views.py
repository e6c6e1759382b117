"""Quick access to an array's numbers, for loops that run both compiled and in plain Python."""

from typing import Any

from numpy.typing import NDArray


def numbers_of(array: NDArray[Any]) -> Any:
    """The array, for reading and writing one number at a time.

    Compiled, it is the array itself. In plain Python it is a memoryview, which is several times
    as fast as NumPy at that, and gives Python's own numbers.
    """
    return array.data
