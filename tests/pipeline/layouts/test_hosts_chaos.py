"""Kills and freezes at random, on any process of three hosts. HOSTS_CHAOS_SEED gives other victims and delays."""

import os
import random

import pytest

from chaos import HOST_LAYOUTS, torment_hosts


@pytest.mark.long
@pytest.mark.parametrize("layout", HOST_LAYOUTS, ids=lambda layout: f"zero{layout['trainer__zero']}")
def test_the_weights_are_those_of_an_undisturbed_group(tmp_path, socket_folder, layout):
    draw = random.Random(f"{os.environ.get('HOSTS_CHAOS_SEED')} {layout['trainer__zero']}")
    assert torment_hosts(draw, tmp_path, socket_folder, 25, layout)
