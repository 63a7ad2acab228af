"""Gives Ray's workers faults that no signal can cause. Put this folder on PYTHONPATH to use it.

A request sets one off by the token that its prompt begins with.
"""

import os
import sys
import time

POISON, SLOW, UNHEARD = 200, 201, 202


def _install():
    from workers.messages import Step
    from workers.runtime.links import Inbox

    take = Inbox.take

    def faulty_take(inbox):
        envelope = take(inbox)
        if not (envelope and isinstance(envelope.message, Step)):
            return envelope
        starts = [chunk.token_ids[0] for chunk in envelope.message.chunks if chunk.start == 0]
        if POISON in starts:
            os._exit(1)
        if SLOW in starts:
            _delay_next_launch()
        if UNHEARD in starts and _am_first_to(f"{os.environ['FAULTS']}/unheard"):
            return None  # The stage's other hosts run the step without this one.
        return envelope

    Inbox.take = faulty_take


def _delay_next_launch():
    from workers.runtime.runner import StageRunner

    launch = StageRunner.launch

    def slow_launch(*arguments):
        StageRunner.launch = launch
        time.sleep(float(os.environ["SLOW_STEP_S"]))
        return launch(*arguments)

    StageRunner.launch = slow_launch


def _am_first_to(path):
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True


if any(argument.endswith("default_worker.py") for argument in sys.orig_argv[:4]):
    _install()
