"""Errors for what cannot be an id. Each names the argument, the value and the fix."""


def not_an_id(value: object) -> TypeError:
    return TypeError(
        f"values must be strings or integers, got {value!r}. Convert each to a string"
        " or an integer, and hash the fields of a struct as separate columns."
    )


def inexact(value: object) -> ValueError:
    return ValueError(
        f"values holds {value!r}, which is not whole or is too large to be exact. Read"
        " ids as integers or strings, and bucket real numbers."
    )


def too_wide(value: object) -> ValueError:
    return ValueError(
        f"values must fit in 64 bits, got {value}. Pass hex(int(value)) for each value:"
        " decimal text would wrap around onto the row of a smaller integer."
    )


def unlike(one: tuple[int, ...], other: tuple[int, ...]) -> TypeError:
    return TypeError(
        f"values must all be lists of one depth, or none of them, got entries of shapes"
        f" {one} and {other}. Put a single value in a list, and read columns of bags"
        " apart from the others."
    )


def too_long(longest: int, length: int) -> ValueError:
    return ValueError(
        f"values has a bag of {longest} ids, and length is {length}. Raise length, or"
        " pass truncate=True to keep the first ids of each bag."
    )
