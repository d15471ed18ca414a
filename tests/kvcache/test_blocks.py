"""Block accounting under arbitrary use, checked against a model of what each slot holds."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from minispec.engine.device.sdpa import slot_runs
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
