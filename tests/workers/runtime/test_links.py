from contextlib import closing

import ml_dtypes
import numpy as np

from workers.messages.steps import Activations, Chunk, Departure, RequestSampling, Sampling, Step
from workers.runtime.transport.links import Inbox, Link

EPOCH = b"this pipeline"


def test_steps_and_tensors_arrive_whole_and_in_order():
    sampling = RequestSampling(Sampling(0.7, seed=-(2**63)))
    step = Step(7, [Chunk([1, 2], 30, 5, 1, b"\x01\0\0\0", sampling=sampling)])
    hidden = np.random.default_rng(0).normal(size=(300, 576)).astype(ml_dtypes.bfloat16)
    with (
        closing(Inbox("127.0.0.1", EPOCH)) as inbox,
        closing(Link(inbox.address, EPOCH, "A", 10)) as link,
    ):
        link.send(step)
        link.send_activations(7, {"hidden": hidden, "strided": hidden[:, ::2]})
        assert inbox.await_senders(["A"], 10) == []
        assert inbox.receive(10).message == step
        assert inbox.receive(10).message == Departure()  # They are large enough to be announced.
        message, tensors = inbox.receive(10)
    assert isinstance(message, Activations)
    assert tensors["hidden"].dtype == hidden.dtype
    np.testing.assert_array_equal(tensors["hidden"], hidden)
    np.testing.assert_array_equal(tensors["strided"], hidden[:, ::2])


def test_another_epoch_is_not_heard():
    with (
        closing(Inbox("127.0.0.1", EPOCH)) as inbox,
        closing(Link(inbox.address, b"an older one", "A", 10)),
        closing(Link(inbox.address, EPOCH, "B", 10)),
    ):
        assert inbox.await_senders(["A", "B"], 1.5) == ["A"]
