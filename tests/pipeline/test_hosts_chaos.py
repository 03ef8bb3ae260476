"""Kills and freezes at random, on any process of three hosts. HOSTS_CHAOS_SEED gives other victims and delays."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

from chaos import DROPOUT, GPT2, pick_victim
from group import ENDLESS, Group, assert_stopped_as_undisturbed
from harness import write_json

STRIKES = 25
TIMEOUTS = {"run__stall_timeout": "2s", "run__host_timeout": "1s", "run__max_restarts": 1000}


def strike(draw, group, sockets):
    rank = draw.randrange(group.count)
    role, victim = pick_victim(draw, sockets, group.hosts[rank].pid)
    try:
        if draw.random() < 0.3:  # around either timeout
            signal.pidfd_send_signal(victim, signal.SIGSTOP)
            time.sleep(draw.uniform(0, 2.5))
            signal.pidfd_send_signal(victim, signal.SIGCONT)
        elif role == "supervisor":
            group.kill_host(rank)
            group.start_host(rank)
        else:
            signal.pidfd_send_signal(victim, signal.SIGKILL)
    finally:
        os.close(victim)


def await_progress(group, steps):
    goal = len(group.records("step")) + steps
    group.wait_for(lambda: len(group.records("step")) >= goal, "more steps")


@pytest.mark.long
@pytest.mark.parametrize(("zero", "across"), [(0, "false"), (2, "false"), (3, "true")])
def test_the_weights_are_those_of_an_undisturbed_group(tmp_path, socket_folder, zero, across):
    settings = ENDLESS | TIMEOUTS | {"run__model": write_json(tmp_path / "gpt2/config.json", GPT2 | DROPOUT)}
    settings |= {"trainer__replicas": 2, "trainer__zero": zero, "run__shard_across_hosts": across}
    draw = random.Random(f"{os.environ.get('HOSTS_CHAOS_SEED')} {zero}")
    group = Group(tmp_path, hosts=3, **settings).start().wait_for_generation(0)
    for _ in range(STRIKES):
        if draw.random() < 0.6:  # or else it would be starting for most of the strikes
            await_progress(group, 3)
        time.sleep(draw.expovariate(1 / draw.choice([0.01, 0.1])))
        with suppress(ProcessLookupError):
            strike(draw, group, socket_folder)
    await_progress(group, 30)
    group.hosts[1].terminate()
    group.end(75)
    assert len(group.records("start")) > 1 and not list(group.folder.glob(".step-*"))
    assert_stopped_as_undisturbed(group, Group(tmp_path, "undisturbed", hosts=3, **settings))
