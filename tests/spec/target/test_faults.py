"""Simulated faults of the drafter and the network. The times here are the fake clock's."""

from collections import Counter

import pytest

from minispec import Draft
from minispec.config import DrafterConfig
from minispec.net import messages
from minispec.net.messages import Replies, Reply, Updates, well_formed
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import VOCAB, make_model, reference_greedy, save_model, save_tokenizer
from tests.support.schedules import Schedules
from tests.support.world import TARGET, World

[PROMPT] = random_prompts([10])


def timed(world, count=60, prompt=PROMPT):
    started = world.now
    [result] = generate(world.engine, [prompt], greedy(count))
    return result, world.now - started


def test_seeded_fault_schedules(tmp_path):
    schedules = Schedules(tmp_path)
    seen = sum(map(schedules.run, [*range(40), 79]), Counter())  # 79 has steps that take no time
    for event in ("accepted", "stale", "malformed", "resync", "full", "queue_full", "preemptions"):
        assert seen[event], event
    assert seen["breaker_trips"] and seen["target restarts"] and seen["branch guesses"]
    assert seen["side paths accepted"] and seen["grammars checked"]
    assert schedules.run(7) == schedules.run(7)


def test_without_a_drafter_nothing_is_waited_for(target):
    result, seconds = timed(World(target))
    assert seconds == pytest.approx(6.0, abs=0.01) and result.speculation.rounds == 0


@pytest.mark.parametrize("policy", ["ordinary", "parallel", "hybrid"])
def test_drafting_overlaps_verification(target, policy):
    world = World(target, speculative={"policy": policy})
    world.add_drafter(target, step_s=0.02)
    result, seconds = timed(world, 81)
    assert result.speculation.accepted == 60
    assert seconds == pytest.approx(21 * 0.1, abs=0.01), "the target's passes, and no wait"


def test_parallel_never_waits_until_drafting_is_the_bottleneck(target, drafter):
    modes = {}
    for step_s in (0.01, 0.04):
        world = World(target, speculative={"policy": "parallel"})
        world.add_drafter(drafter, step_s)
        result, seconds = timed(world, 120)
        modes[step_s] = world.proposer.modes
        assert world.proposer.measured.draft_s == pytest.approx(step_s, rel=0.5)
        assert (seconds > 0.1 * modes[step_s].total() + 0.01) == (step_s == 0.04)
        assert result.speculation.accepted > 20
    assert (
        "conservative" not in modes[0.01] and modes[0.04]["conservative"] > modes[0.04]["parallel"]
    )


def test_a_slow_drafter_that_never_errs_is_seen_as_the_bottleneck(target):
    world = World(target, speculative={"policy": "hybrid"})
    world.add_drafter(target, 0.11)
    result, _ = timed(world)
    assert world.proposer.measured.draft_s == pytest.approx(0.11, rel=0.1)
    assert world.proposer.modes["conservative"] > 5 and result.speculation.accepted > 30


def test_a_late_guess_from_before_a_repair_is_no_second_rollback(target):
    world = World(target, speculative={"policy": "parallel"})
    world.network.latency_s = 0.015  # so that wrong continuations are still on their way
    world.add_drafter(target, 0.02, DrafterConfig(synthetic_acceptance=0.7))
    wrong_flags, propose = [], world.proposer.propose

    def spy(requests):
        placed = world.proposer.sessions.values()
        wrong_flags.extend(session.rollback for session in placed if session.drafts)
        propose(requests)

    world.proposer.propose = spy
    generate(world.engine, [PROMPT], greedy(150, logit_bias={9: 100}))
    assert len(wrong_flags) > 20 and not any(wrong_flags)


def test_hybrid_switches_with_the_rollback_ratio(target, drafter):
    world = World(target)
    world.add_drafter(drafter)
    timed(world, 120)
    assert world.proposer.modes["ordinary"] > 3 < world.proposer.modes["parallel"]


def test_a_frozen_drafter_costs_three_waits_and_is_used_again_after(target, drafter):
    world = World(target)
    node = world.add_drafter(drafter)
    timed(world)
    node.frozen_until = world.now + 30
    result, seconds = timed(world, 200)
    assert seconds == pytest.approx(20 + 3 * 0.4, abs=0.05)
    assert world.proposer.counts["breaker_trips"] == 1
    world.idle(12)
    assert timed(world)[0].speculation.accepted > 15


def test_a_slow_drafter_trips_the_breaker_and_a_probe_closes_it(target, drafter):
    world = World(target)
    node = world.add_drafter(drafter, step_s=0.5)
    _, seconds = timed(world, 300)
    assert world.proposer.status()["breaker_open"] == 1 and seconds < 1.1 * 30
    node.step_s = 0.01
    world.idle(40)
    assert timed(world)[0].speculation.accepted > 15
    assert world.proposer.status()["breaker_open"] == 0


def test_a_drafter_that_is_reading_a_long_prompt_has_not_failed(target):
    world = World(target)
    world.add_drafter(target, step_s=0.02, max_num_batched_tokens=4)
    result, _ = timed(world, 80, random_prompts([400])[0])
    assert not world.proposer.counts["timeouts"]
    assert 10 < result.speculation.accepted < 55


def test_sessions_go_to_the_least_loaded_drafter_and_move_when_it_leaves(target, drafter):
    world = World(target)
    busy, free = world.add_drafter(drafter), world.add_drafter(drafter)
    for name in "ab":
        busy.engine.add_request(name, PROMPT, greedy(400))
    world.idle(1)
    results = [world.engine.add_request(str(i), PROMPT, greedy(60)) for i in range(6)]
    for _ in range(3):
        world.engine.step()
    assert [len(node.drafter.sessions) for node in (busy, free)] == [2, 4]
    free.service.close()
    for _ in range(3):
        world.engine.step()
    assert len(busy.drafter.sessions) == 6
    generate(world.engine, [], [])
    assert token_ids(results) == [reference_greedy(target, PROMPT, 60)] * 6


def test_a_vanished_targets_sessions_are_freed(target, drafter):
    world = World(target)
    node = world.add_drafter(drafter)
    world.engine.add_request("a", PROMPT, greedy(60))
    world.engine.step()
    assert node.engine.pool.usage > 0
    world.advance(7)
    assert node.engine.pool.usage == 0 and not node.drafter.sessions


@pytest.mark.parametrize("interval", [1, 4])
def test_the_drafters_users_get_a_step_after_every_k(target, drafter, interval):
    world = World(target, step_s=0.001, speculative={"policy": "ordinary", "draft_timeout_ms": 999})
    node = world.add_drafter(
        drafter, config=DrafterConfig(fairness_interval=interval, user_share=0)
    )
    world.engine.add_request("a", PROMPT, greedy(500))
    world.engine.step()
    [long] = random_prompts([100])
    own = node.engine.add_request("own", long, greedy(10))
    node.steps.clear()
    while not own.finished:
        world.engine.step()
    streaks = "".join("s" if speculative else " " for speculative, _ in node.steps).split(" ")
    assert set(map(len, streaks[1:-1])) == {interval}
    assert max(tokens for _, tokens in node.steps) == 16, "its prompt is read in chunks"
    assert own.outputs[0].token_ids == reference_greedy(drafter, long, 10)


@pytest.mark.parametrize("share", [None, 0.5])
def test_the_drafters_users_keep_their_share_of_its_time(target, drafter, share):
    world = World(target, step_s=0.001, speculative={"policy": "ordinary", "draft_timeout_ms": 999})
    node = world.add_drafter(drafter, config=DrafterConfig(user_share=share) if share else None)
    for name in "abcd":
        world.engine.add_request(name, PROMPT, greedy(500))
    world.engine.step()
    own, started = node.engine.add_request("own", PROMPT, greedy(30)), world.now
    while not own.finished:
        world.engine.step()
    assert 30 * node.step_s / (world.now - started) == pytest.approx(share or 0.25, rel=0.1)
    users_s, drafting_s = (node.service.status()[f"seconds/{w}"] for w in ("users", "drafting"))
    assert users_s / (users_s + drafting_s) == pytest.approx(share or 0.25, rel=0.15)


@pytest.mark.parametrize("lengths", [[20] * 5, [100]], ids=["many", "one large"])
def test_neither_side_starves_the_other_of_blocks(target, drafter, lengths):
    world = World(target)
    node = world.add_drafter(drafter, num_kv_blocks=32)
    prompts = random_prompts(lengths)
    served = [world.engine.add_request(str(i), PROMPT[i:], greedy(150)) for i in range(2)]
    for _ in range(10):
        world.engine.step()
    own = [node.engine.add_request(str(i), p, greedy(20)) for i, p in enumerate(prompts)]
    before = world.engine.stats.speculation.accepted
    while not all(result.finished for result in own):
        assert not any(result.finished for result in served)
        world.engine.step()
    assert world.engine.stats.speculation.accepted > before or lengths == [100]
    assert token_ids(own) == [reference_greedy(drafter, prompt, 20) for prompt in prompts]


def test_no_origin_hits_anothers_cached_prefix(target, drafter):
    world = World(target)
    node = world.add_drafter(drafter)
    [prompt] = random_prompts([41])

    def tokens_read():
        node.steps.clear()
        timed(world, 3, prompt)
        world.idle(0.5)
        return node.steps[0][1]

    assert [tokens_read(), tokens_read()] == [41, 1]
    assert generate(node.engine, [prompt], greedy(1))[0].num_cached_tokens == 0
    world.start_target()
    world.idle(1)
    assert tokens_read() == 41


@pytest.mark.parametrize(
    ("ratio", "step_s", "kept"),
    [(1, 0.01, 800), (0.5, 0.01, 400), ("auto", 0.01, 800), ("auto", 0.04, 256)],
)
def test_context_compression(target, drafter, ratio, step_s, kept):
    world = World(target)
    node = world.add_drafter(
        drafter, step_s, DrafterConfig(context_keep_ratio=ratio), num_kv_blocks=512
    )
    timed(world)
    [prompt] = random_prompts([800])
    world.engine.add_request("long", prompt, greedy(20))
    world.engine.step()
    [session] = node.drafter.sessions.values()
    assert session.tokens[: session.settled] == prompt[: kept // 2] + prompt[-kept // 2 :]


def test_a_request_longer_than_the_drafters_context_still_gets_drafts(target):
    world = World(target)
    world.add_drafter(target, max_model_len=32)
    [prompt] = random_prompts([50])
    params = greedy(100, temperature=4.0, seed=0)  # the noise, by position, decides most tokens
    [result] = generate(world.engine, [prompt], params)
    assert token_ids([result]) == token_ids(generate(make_engine(target), [prompt], params))
    assert result.speculation.accepted > 30


@pytest.mark.parametrize("wider", ["target", "drafter"])
def test_differently_padded_vocabularies(tmp_path, target, wider):
    model = make_model()
    model.resize_token_embeddings(VOCAB + 56, mean_resizing=False)
    model.lm_head.weight.data[VOCAB:] = -model.lm_head.weight.data[:56]  # padding that gets picked
    wide = save_model(tmp_path, model)
    big, small = (wide, target) if wider == "target" else (target, wide)
    world = World(big)
    world.add_drafter(small)
    plain, sampled = generate(world.engine, [PROMPT] * 2, [greedy(60), greedy(60, temperature=1.0)])
    assert plain.outputs[0].token_ids == reference_greedy(big, PROMPT, 60)
    assert (max(plain.outputs[0].token_ids) >= VOCAB) == (wider == "target")
    assert plain.speculation.accepted and sampled.speculation.accepted
    assert not world.proposer.link.counts["malformed"]


def test_a_different_tokenizer_of_the_same_size_is_refused(tmp_path, target, caplog):
    other = save_model(tmp_path, tokenizer=False)
    save_tokenizer(tmp_path, shuffled=True)
    world = World(target)
    world.add_drafter(other)
    assert timed(world)[0].speculation.rounds == 0 and not world.proposer.link.peers
    assert caplog.text.count("refused a drafter: the tokenizers differ") == 1
    assert caplog.text.count("refused by a target") == 1


def test_a_rounds_messages_do_not_grow_with_the_context(target):
    sizes = []
    for length in (300, 900):
        world = World(target)
        node = world.add_drafter(target, num_kv_blocks=512)
        timed(world, 40, random_prompts([length])[0])
        frames = world.wire.sent + node.wire.sent
        rounds = [f for f in frames if isinstance(messages.decode(f)[1], Updates | Replies)]
        *_, largest, with_prompt = sorted(map(len, rounds))
        assert with_prompt > length
        sizes.append(largest)
    assert abs(sizes[0] - sizes[1]) < 8 and sizes[1] < 200


@pytest.mark.parametrize(
    "guess",
    [
        Draft(VOCAB),
        Draft(5, [5, VOCAB], [0.5, 0.5]),
        Draft(5, [5, 6], [0.5, 0.4]),
        Draft(5, [5, 6], [0.0, 1.0]),
        Draft(5, [6], [1.0]),
        Draft(5, [5, 5], [0.5, 0.5]),
        Draft(5, [5, 6], [1.0]),
        Draft(5, [5, 6], [float("nan"), 1.0]),
        Draft(-1),
    ],
    ids=str,
)
def test_a_bad_guess_is_dropped_and_counted(target, guess):
    assert well_formed(Reply(0, 1, guesses=[Draft(5), Draft(5, [6, 5], [0.25, 0.75])]), VOCAB)
    world = World(target)
    node = world.add_drafter(target)
    node.frozen_until = 1e9
    result = world.engine.add_request("a", PROMPT, greedy(4))
    world.engine.step()
    first = Draft(result.outputs[0].token_ids[0])
    reply = Replies([Reply(0, 1, "drafts", len(PROMPT), [first, guess])])
    node.wire.send(TARGET, messages.encode(node.service.link.id, reply))
    generate(world.engine, [], [])
    assert world.proposer.link.counts["malformed"] == 1 and result.speculation.drafted == 0
