import itertools
import json
import math

import numpy as np
from pydantic import TypeAdapter
from safetensors.numpy import load_file

from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.runtime.checkpoint.parts import Cut, Part, assemble, overlap
from paddle_pp_passes.runtime.checkpoint.tensor_files import LazyArray, write_tensors

SHAPE = (6, 2, 12)
WHOLE = 1 + np.arange(math.prod(SHAPE)).reshape(SHAPE)
EVEN = [(0, 1), (0, 2), (0, 3), (1, 2), (2, 2), (2, 4)]
PLACEMENTS = [
    [],
    *([(degree, Split(axis))] for axis, degree in EVEN),
    *([(4, Split(0))], [(5, Split(2))]),  # Padded.
    *([(2, Split(2, (4,)))], [(2, Split(2, (8, 2, 2)))], [(2, Split(0, (2,)))]),
    [(2, Split(2, (8, 2, 2))), (4, Split(0))],  # Two axes of the tensor.
    [(2, Split(2, (4,))), (4, Split(2))],  # One axis twice.
]


def parts_of(placement, ends):
    """Each rank's tensor, in spans that end there."""
    for positions in itertools.product(*(range(degree) for degree, _ in placement)):
        cuts = [Cut("", n, at, split) for (n, split), at in zip(placement, positions, strict=True)]
        part = Part("key", None, tuple(cuts), (0, WHOLE.size))
        local = part.cut(WHOLE)
        for start, end in itertools.pairwise([0, *(min(e, local.size) for e in ends), local.size]):
            yield part._replace(span=(start, end)), local[start:end]


def test_a_part_is_stored_as_nested_lists():
    part = Part("key", None, (Cut("tensor", 2, 1, Split(2, (8, 2))),), (0, 9))
    stored, adapter = b'["key",null,[["tensor",2,1,[2,[8,2]]]],[0,9]]', TypeAdapter(Part)
    assert adapter.dump_json(part) == stored
    assert adapter.validate_python(json.loads(stored)) == part


def test_a_rank_holds_its_run_of_each_segment_and_then_padding():
    def held(whole, *cuts):
        return Part("key", None, tuple(Cut("", *cut) for cut in cuts), (0, 99)).cut(whole).tolist()

    row = np.arange(1, 9)
    assert held(row, (2, 1, Split(0))) == [5, 6, 7, 8]
    assert held(row, (2, 1, Split(0, (4, 2, 2)))) == [3, 4, 6, 8]
    assert held(row, (3, 2, Split(0))) == [7, 8, 0]
    assert held(row, (2, 1, Split(0, (4, 2, 2))), (3, 1, Split(0))) == [6, 8]
    assert held(row.reshape(2, 4), (2, 1, Split(1)), (2, 0, Split(0))) == [3, 4]
    for placement in PLACEMENTS:
        np.testing.assert_array_equal(assemble(parts_of(placement, [7]), SHAPE), WHOLE)


def test_a_part_of_any_layout_is_filled_once_from_those_of_any_other():
    for stored_placement, placement in itertools.product(PLACEMENTS, PLACEMENTS):
        stored_parts = list(parts_of(stored_placement, [17]))
        for part, expected in parts_of(placement, [5, 5, 31]):
            found = np.zeros_like(expected)
            for stored, contents in stored_parts:
                for source, target, length in overlap(stored, part, SHAPE):
                    found[target : target + length] += contents[source : source + length]
            np.testing.assert_array_equal(found, expected)


def test_the_library_reads_what_is_written(tmp_path):
    arrays = {
        "flags": np.array([True, False, True]),
        "größe": WHOLE.transpose(),
        "scalar": np.array(1.5, np.float16),
        "empty": np.zeros((0, 2), np.float32),
    }
    lazy = {name: LazyArray(a.shape, a.dtype, lambda a=a: a) for name, a in arrays.items()}
    write_tensors(tmp_path / "file", lazy, {"format": "pt"})
    for name, found in load_file(tmp_path / "file").items():
        np.testing.assert_array_equal(found, arrays.pop(name), strict=True)
    assert not arrays
