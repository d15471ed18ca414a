"""The prefix cache, preemption and aborts never change an output or leak a block."""

import psutil
import pytest

from minispec import RequestError
from tests.support.engines import Oracle, generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import reference_greedy


def test_a_repeated_prompt_of_whole_blocks_writes_to_no_shared_block(target):
    engine = make_engine(target)
    prompts = random_prompts([16])
    [first] = generate(engine, prompts, greedy())
    shared, written, forward = set(engine.pool._hash_of), set(), engine.runner.forward

    def spy(batch):
        written.update(slot // 4 for slot in batch.slots(4))
        return forward(batch)

    engine.runner.forward = spy
    [second] = generate(engine, prompts, greedy())
    assert token_ids([first, second]) == [reference_greedy(target, prompts[0], 24)] * 2
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 12)
    assert written and not written & shared


def test_two_identical_prompts_in_one_step(target):
    [prompt] = random_prompts([13])
    results = generate(make_engine(target), [prompt, prompt], greedy())
    assert token_ids(results) == [reference_greedy(target, prompt, 24)] * 2


def test_a_rejected_draft_that_filled_a_block_is_not_cached(target):
    [prompt] = random_prompts([4])
    truth = reference_greedy(target, prompt, 12)
    oracle = Oracle(prompt + truth, count=5, wrong={7})
    engine = make_engine(target, oracle)
    generate(engine, [prompt], greedy(12))
    rejected, true = oracle.sequence[:9], (prompt + truth)[:9]
    results = generate(engine, [rejected, true], greedy(6))
    assert [result.num_cached_tokens for result in results] == [4, 8]
    assert token_ids(results) == [reference_greedy(target, each, 6) for each in (rejected, true)]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("budget", [3, 512])
def test_a_pool_for_one_and_a_half_requests(target, caching, budget):
    prompts = random_prompts([8, 8, 5, 9])
    expected = [reference_greedy(target, prompt, 32) for prompt in prompts]
    options = {"enable_prefix_caching": caching, "max_num_batched_tokens": budget}
    engine = make_engine(target, Oracle(prompts[1] + expected[1]), num_kv_blocks=15, **options)
    assert token_ids(generate(engine, prompts, greedy(32))) == expected
    assert engine.scheduler.preemptions > 0


def test_a_request_that_could_never_fit_is_refused_and_others_go_on(target):
    engine = make_engine(target, num_kv_blocks=5, max_model_len=64)
    short, long, too_long = random_prompts([5, 18, 64])
    running = engine.add_request("running", short, greedy(16))
    engine.step()
    with pytest.raises(RequestError, match="18 tokens.*KV for 21 tokens.*holds 20"):
        engine.add_request("long", long, greedy(4))
    with pytest.raises(RequestError, match="64 tokens.*of 64"):
        engine.add_request("too long", too_long, greedy(1))
    with pytest.raises(RequestError, match="already in use"):
        engine.add_request("running", short, greedy(1))
    open_ended = generate(engine, [long], greedy(None))
    expected = [reference_greedy(target, short, 16), reference_greedy(target, long, 3)]
    assert token_ids([running, *open_ended]) == expected


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "prefill", "decode"])
def test_abort_frees_the_blocks(target, steps):
    engine = make_engine(target, max_num_batched_tokens=8)
    result = engine.add_request("gone", random_prompts([20])[0], greedy(n=2))
    for _ in range(steps):
        engine.step()
    assert (engine.pool.usage > 0) == (steps > 0)
    engine.abort("gone")
    assert [output.finish_reason for output in result.outputs] == ["abort", "abort"]
    assert engine.pool.usage == 0 and engine.step() == []


def test_the_pool_costs_memory_only_as_it_is_used(target):
    before = psutil.Process().memory_info().rss
    engine = make_engine(target, num_kv_blocks=2**15, block_size=256)  # 2 GB
    generate(engine, random_prompts([50]), greedy())
    assert psutil.Process().memory_info().rss - before < 100e6


def test_an_older_requests_drafts_are_cut_before_a_younger_one_is_preempted(target):
    prompts = random_prompts([3, 4])
    expected = [reference_greedy(target, p, n) for p, n in zip(prompts, (5, 2), strict=True)]
    engine = make_engine(target, Oracle(prompts[0] + expected[0]), num_kv_blocks=3)
    assert token_ids(generate(engine, prompts, [greedy(5), greedy(2)])) == expected
    assert engine.scheduler.preemptions == 0
