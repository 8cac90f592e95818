"""The stored formats of docs/compatibility.md, in Python's own integers."""

import re


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def text_word(data):
    word = mix(len(data) + 0x9E3779B97F4A7C15)
    for start in range(0, len(data), 8):
        word = mix(word ^ int.from_bytes(data[start : start + 8], "little"))
    return word


def word(value):
    if value is None:
        return int.from_bytes(b"missing!")
    if re.fullmatch("0|-?[1-9][0-9]{0,19}", str(value)):
        return int(value) % 2**64
    return text_word(value.encode("utf-8", "surrogatepass"))


def row(value, num_rows, field):
    """The stored format, as docs/compatibility.md gives it. It must never change."""
    return mix(mix(word(value)) ^ word("field " + field)) % num_rows


def mix32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def hash_of(key, number):
    return mix32(mix32(((key >> 32) + (number + 1) * 0x9E3779B9) % 2**32) ^ key % 2**32)


def row_in(buckets, key):
    for turn in range(len(buckets)):
        words = buckets[(hash_of(key, 0) + turn) % len(buckets)]
        for low, high, row in zip(words[:5], words[5:10], words[10:15], strict=True):
            if row and high << 32 | low == key:
                return row - 1
        if not words[15]:
            break
    return -1


def count_in(sketch, key):
    return min(sketch[hash_of(key, number) % len(sketch)] for number in (1, 2, 3))
