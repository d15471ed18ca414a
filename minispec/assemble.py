"""Wires engines, proposers and sockets together as the settings ask."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import torch

from minispec.config import DrafterConfig, EngineConfig, SpeculativeConfig
from minispec.config.plugins import is_plugin
from minispec.engine.core import Engine
from minispec.engine.device import hardware
from minispec.engine.proposer import Proposer
from minispec.engine.runner import simulated
from minispec.engine.runner.memory import divide_gpu, needs_of
from minispec.net.addresses import is_local
from minispec.net.security import default_keys, read_keys
from minispec.net.transport import Dialer, Listener
from minispec.spec.drafter.service import DraftService
from minispec.spec.heads.load import names_head
from minispec.spec.heads.proposer import HeadProposer
from minispec.spec.policy.builtin import make_policy
from minispec.spec.target.local import LocalProposer
from minispec.spec.target.ngram import NgramProposer
from minispec.spec.target.owned import OwnedProposer
from minispec.spec.target.plugin import make_proposer
from minispec.spec.target.remote import RemoteProposer


def build_target(config: EngineConfig, speculative: SpeculativeConfig) -> Engine:
    """The proposer comes first, so that a mistake in it shows before the large model loads."""
    make_policy(speculative.policy)
    beside_drafter = speculative.method == "remote" and (
        speculative.model or is_local(speculative.listen or "")
    )
    if (
        beside_drafter
        and config.threads is None
        and hardware.choose_device(config.device).type == "cpu"
    ):
        ours, theirs = hardware.split_cores(config.tensor_parallel_size)
        config = dataclasses.replace(config, threads=ours)
        speculative = dataclasses.replace(speculative, threads=speculative.threads or theirs)
    config, speculative = share_gpu(config, speculative)
    proposer = build_proposer(config, speculative)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(proposer.close)
        engine = Engine(config, proposers=[proposer])
        on_failure.callback(engine.close)
        engine.use(proposer)
        on_failure.pop_all()
    return engine


def share_gpu(
    config: EngineConfig,
    speculative: SpeculativeConfig,
    own_process: Sequence[bool] = (),
    proposers: Sequence[Proposer] = (),
) -> tuple[EngineConfig, SpeculativeConfig]:
    """Size the pools of a target and a draft model together, if they are to be on one GPU.

    A benchmark may run several copies of the draft model, and says which have their own process.
    It may also have other `proposers` that need memory.
    """
    if not speculative.model or not speculative.shares_gpu(config):
        return config, speculative
    sized = speculative.gpu_memory_utilization or (
        config.num_kv_blocks and speculative.num_kv_blocks
    )
    if sized or names_head(config, speculative):  # the engine leaves a head room
        return config, speculative
    drafter = speculative.engine_config(config)
    if config.simulated_gpu and drafter.simulated_gpu and speculative.method != "remote":
        ours, theirs = simulated.pool_blocks([config, drafter])
        speculative = dataclasses.replace(speculative, num_kv_blocks=theirs)
        return dataclasses.replace(config, num_kv_blocks=ours), speculative
    if config.simulated or drafter.simulated:  # a simulated child has a card of its own
        return config, speculative
    device = hardware.choose_device(drafter.device)
    if device.type == "cpu":
        return config, speculative
    own_process = own_process or [speculative.method == "remote"]
    config, drafter = divide_gpu(config, drafter, device, own_process, needs_of(proposers))
    return config, dataclasses.replace(speculative, num_kv_blocks=drafter.num_kv_blocks)


def build_drafter(config: EngineConfig, drafter: DrafterConfig) -> DraftService:
    beside_target = sum(is_local(address) for address in drafter.target)
    keys = read_keys(config.cluster_secret_file)
    for address in () if keys else drafter.target:
        default_keys(address, drafter.allow_insecure)  # so that a fault shows before the load
    if (
        beside_target
        and config.threads is None
        and hardware.choose_device(config.device).type == "cpu"
    ):
        config = dataclasses.replace(
            config, threads=hardware.split_cores(1, config.tensor_parallel_size)[1]
        )
    engine = Engine(config)
    service = DraftService(engine, drafter, Dialer(drafter.target, keys, drafter.allow_insecure))
    service.engine.grammars.prepare_early()  # a pause later on would count as a missed deadline
    service.link.start()
    return service


def build_proposer(
    config: EngineConfig,
    speculative: SpeculativeConfig,
    load: Callable[[EngineConfig], Engine] = Engine,
) -> Proposer:
    if speculative.method is None:
        return Proposer()
    if is_plugin(speculative.method):
        return make_proposer(speculative.method, speculative)
    if speculative.method == "ngram":
        return NgramProposer(speculative)
    if names_head(config, speculative):
        return HeadProposer(config, speculative)
    if not speculative.model:
        keys = read_keys(config.cluster_secret_file)
        listener = Listener(speculative.listen or "", keys, speculative.allow_insecure)
        return RemoteProposer(speculative, listener)
    if speculative.method == "remote":
        return OwnedProposer(speculative, speculative.engine_config(config))
    # PyTorch has one pool of threads for the process, and its size is the target's to choose.
    threads = config.threads or torch.get_num_threads()
    drafter = dataclasses.replace(speculative.engine_config(config), threads=threads)
    return LocalProposer(speculative, load(drafter))
