import pytest

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.units import parse_bytes

SPELLINGS = {
    4096: 4096,
    8e9: 8 * 10**9,
    "+7 B": 7,
    "32MiB": 32 * 2**20,
    " 1.5 gb ": 15 * 10**8,
    "1.GB": 10**9,
    ".5Ki": 512,
    "2T": 2 * 10**12,
    "1e3k": 10**6,
    "1TiB": 2**40,
}


def test_every_spelling_of_a_size():
    assert {text: parse_bytes(text) for text in SPELLINGS} == SPELLINGS


@pytest.mark.parametrize("text", ["1,5GB", "1 GB each", "8Gbit", "2e", "-1k", "", True, "inf"])
def test_what_could_be_misread_is_refused(text):
    with pytest.raises(ConfigError, match="size"):
        parse_bytes(text)
