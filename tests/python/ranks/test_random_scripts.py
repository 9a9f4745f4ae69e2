"""Seeded random scripts. Each equals one process, or is refused for a cause that it has given.

TEST_SCRIPTS sets how many scripts run, and TEST_FIRST_SCRIPT the first seed.
"""

import os
import random
import warnings

import pytest
from models import assert_equal_on_all_ranks
from random_script import Script
from torch.testing import assert_close

import ringfuse.torch as hvd

ACTIONS = [name for name in vars(Script) if name[0] != "_"]
ACTIONS += ["backward", "step", "zero_grad"] * 5
FIRST = int(os.environ.get("TEST_FIRST_SCRIPT", "0"))


def run(script, actions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # PyTorch gives this one only once in a process.
        warnings.filterwarnings("ignore", "grad and param do not obey")
        for action in actions:
            getattr(script, action)()
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("TEST_SCRIPTS", "25"))))
def test_a_random_script_equals_one_process_or_is_refused(seed):
    actions = [*random.Random(seed).choices(ACTIONS, k=30), "step", "_consolidate"]
    print(actions)
    expected_warnings = run(expected := Script(seed, is_distributed=False), actions)
    ours, refusal = Script(seed, is_distributed=True), None
    try:
        our_warnings = run(ours, actions)
    except RuntimeError as error:
        refusal = next((phrase for phrase in ours.refusals if phrase in str(error)), None)
        if refusal is None:
            raise
    print("refused:", refusal)
    assert hvd.allgather_object(refusal) == [refusal] * hvd.size()
    assert_equal_on_all_ranks(ours.model)
    if refusal is None:
        assert our_warnings == expected_warnings
        assert_close(ours.seen, expected.seen)
        assert_close(ours.model.state_dict(), expected.model.state_dict())
        assert_close(ours.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])
