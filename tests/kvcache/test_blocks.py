"""Block accounting under arbitrary use, checked against a model of what each slot holds."""

import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from minispec.engine.attention.sdpa import slot_runs
from minispec.kvcache.blocks import BlockPool
from minispec.kvcache.table import BlockTable

SIZE = 2
tokens = st.lists(st.integers(0, 1), max_size=7)
which = st.integers(0, 3)


class Accounting(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(12, SIZE)
        self.salts = ["", "", "", "other"]
        self.tables = [BlockTable(self.pool, salt) for salt in self.salts]
        self.committed = [[] for _ in self.tables]
        self.slots = {}  # the salt and prefix whose KV each slot holds

    @rule(index=which, new=tokens, drafts=tokens)
    def step(self, index, new, drafts):
        table, committed = self.tables[index], self.committed[index]
        committed += new
        if committed and not table.blocks:
            table.reuse_prefix(committed, len(committed) - 1)
        sequence = committed + drafts
        if table.missing(len(sequence)) > self.pool.num_free:
            table.rollback(0)
            return
        table.grow(len(sequence))
        for position in range(table.computed, len(sequence)):
            block = table.blocks[position // SIZE]
            assert self.pool.owners[block] == 1, "a shared block is written to"
            self.slots[block, position % SIZE] = (self.salts[index], sequence[: position + 1])
        table.computed = len(sequence)
        table.publish(sequence, len(committed))
        table.rollback(len(committed))

    @rule(index=which, length=st.integers(0, 12))
    def take_back(self, index, length):
        del self.committed[index][length:]
        self.tables[index].rewrite(len(self.committed[index]))

    @rule(index=which)
    def preempt(self, index):
        self.tables[index].rollback(0)

    @invariant()
    def every_table_reads_its_own_tokens(self):
        for salt, table, committed in zip(self.salts, self.tables, self.committed, strict=True):
            for position in range(table.computed):
                held = self.slots[table.blocks[position // SIZE], position % SIZE]
                assert held == (salt, committed[: position + 1])

    @invariant()
    def the_books_balance(self):
        owners = Counter(block for table in self.tables for block in table.blocks)
        assert self.pool.owners == [owners[block] for block in range(12)]
        assert self.pool.num_free == 12 - len(owners)
        assert all(len(table.blocks) == -(-table.computed // SIZE) for table in self.tables)

    def teardown(self):
        for table in self.tables:
            table.rollback(0)
        assert sorted(self.pool.allocate(12)) == list(range(12))


TestAccounting = Accounting.TestCase
TestAccounting.settings = settings(max_examples=150, stateful_step_count=30)


def test_sequences_that_grow_in_turn_stay_contiguous_once_the_cache_is_full():
    pool = BlockPool(2048, 16)
    for generation in range(100):
        tables = [BlockTable(pool) for _ in range(4)]
        for length in range(100, 400, 16):
            for table in tables:
                table.grow(length)
        assert all(len(slot_runs(table.blocks, 388, 16)) <= 2 for table in tables)
        for index, table in enumerate(tables):
            table.computed = 388
            table.publish([generation * 4 + index] * 388, 388)
            table.rollback(0)
    assert len(pool._cached) > 800


class CountedSearches(bytearray):
    searched = 0

    def find(self, run, start=0):
        found = super().find(run, start)
        self.searched += (len(self) if found < 0 else found) - start
        return found


@pytest.mark.parametrize("longest_run", [1, 3, 40])
def test_a_fragmented_pool_is_swept_only_a_few_times(longest_run):
    pool, rng = BlockPool(40_000, 16), random.Random(0)
    pool.allocate(40_000)
    free = {
        block
        for start in range(0, 40_000, longest_run + 9)
        for block in range(start, min(40_000, start + rng.randint(1, longest_run)))
    }
    pool.release(sorted(free))
    pool._empty = CountedSearches(pool._empty)
    blocks = pool.allocate(2048)
    assert len(set(blocks) & free) == 2048 == len(free) - pool.num_free
    assert pool._empty.searched < 20 * 40_000
    assert len(slot_runs(blocks, 2048 * 16, 16)) <= 2048 / (longest_run / 2)
