"""What rank 0 sends to the other ranks."""

from array import array

from minispec.engine.batch import Batch, Move, View
from minispec.engine.device.ranks import decode, encode


def test_a_batch_arrives_whole():
    batch = Batch(moves=[Move(70, 3), Move(3, 4)])
    batch.add([5, 6], 7, array("i", [2, 0, 2**20]), 1)
    batch.add(
        [8, 9], 300, array("i", range(76)), 2, [View(47, 47, 2**253), View(48, 46, 2**255 + 1)]
    )
    assert decode(encode(batch)) == batch
    assert decode(encode(Batch())) == Batch()
